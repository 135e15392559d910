load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_library(
    name = "api",
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = [":internal"],
)

cc_library(
    name = "internal",
    srcs = glob([
        "*.cc",
        "*.h",
        "internal/*.cc",
    ]),
    hdrs = glob(["internal/*.h"]),
    visibility = [
        "//bench/api:__pkg__",
        "//tests/api:__pkg__",
    ],
    deps = [
        "//base",
        "//base:byte_size",
        "//base:notice",
        "//comm:host_collectives",
        "//comm:mpi_transport",
        "//comm:thread_transport",
        "//comm/control",
        "//job:compile",
        "//job/lower",
        "//job/optimizers",
        "//job/optimizers:state_names",
        "//runtime/execute",
        "//runtime/execute:rank",
        "//runtime/session",
        "//third_party:abseil",
    ],
    # So that the shared library has all of it.
    alwayslink = True,
)

# What `./dev install` installs.
cc_binary(
    name = "libtroupe.so",
    linkopts = [
        "-Wl,-soname,libtroupe.so",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    visibility = ["//tests:__subpackages__"],
    deps = [":api"],
)
