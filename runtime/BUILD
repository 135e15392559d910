load("//third_party:protobuf.bzl", "protobuf_library")

package(default_visibility = [":users"])

package_group(
    name = "users",
    packages = [
        "//api/...",
        "//bench/...",
        "//launcher/...",
        "//runtime/...",
        "//tests/...",
    ],
)

protobuf_library(
    name = "options_proto",
    source = "options.proto",
)
