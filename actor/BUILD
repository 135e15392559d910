load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

# No threads here, so the compiler can run it too.
cc_library(
    name = "protocol",
    srcs = unity(
        name = "protocol",
        srcs = [
            "dry_run.cc",
            "protocol.cc",
        ],
    ),
    hdrs = [
        "dry_run.h",
        "program.h",
        "protocol.h",
    ],
    visibility = [
        "//job:__subpackages__",
        "//runtime:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = ["//base"],
)

cc_library(
    name = "runner",
    srcs = unity(
        name = "runner",
        srcs = [
            "mailbox.cc",
            "mailbox.h",
            "runner.cc",
            "stream_thread.cc",
            "stream_thread.h",
        ],
    ),
    hdrs = [
        "firing.h",
        "runner.h",
    ],
    linkopts = ["-pthread"],
    visibility = [
        "//bench:__subpackages__",
        "//runtime:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":protocol",
        "//base",
    ],
)
