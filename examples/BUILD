load("@rules_cc//cc:defs.bzl", "cc_binary")

package(default_visibility = ["//tests:__subpackages__"])

filegroup(
    name = "examples",
    srcs = glob(["*.txtpb"]),
)

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]),
)

# The time is in the library, so these need only compile quickly.
[cc_binary(
    name = name,
    srcs = [name + ".cc"] + headers,
    copts = ["-Og"],
    deps = [
        "//api",
        "//third_party:gflags",
    ],
) for name, headers in [
    ("gpt", []),
    (
        "llama",
        ["print_job.h"],
    ),
    (
        "resnet50",
        ["print_job.h"],
    ),
]]
