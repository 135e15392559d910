package_group(
    name = "users",
    packages = [
        "//bench/...",
        "//launcher/...",
        "//runtime/...",
        "//tests/...",
    ],
)
