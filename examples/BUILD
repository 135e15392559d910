filegroup(
    name = "examples",
    srcs = glob([
        "*.py",
        "*.txtpb",
    ]),
    visibility = ["//tests:__subpackages__"],
)
