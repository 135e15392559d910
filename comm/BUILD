load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = [
    "//api:__subpackages__",
    "//bench:__subpackages__",
    "//comm:__subpackages__",
    "//launcher:__subpackages__",
    "//runtime:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = [
        "host_name.h",
        "transport.h",
        "watched.h",
    ],
    deps = ["//base"],
)

cc_library(
    name = "argument_checks",
    srcs = ["argument_checks.cc"],
    hdrs = ["argument_checks.h"],
    deps = [":transport"],
)

cc_library(
    name = "pieces",
    hdrs = ["pieces.h"],
    deps = ["//base"],
)

cc_library(
    name = "thread_transport",
    srcs = unity(
        name = "thread_transport",
        srcs = [
            "thread_hub.cc",
            "thread_hub.h",
            "thread_transport.cc",
        ],
    ),
    hdrs = ["thread_transport.h"],
    deps = [
        ":argument_checks",
        ":pieces",
        ":transport",
    ],
)

cc_library(
    name = "mpi_transport",
    srcs = unity(
        name = "mpi_transport",
        srcs = [
            "mpi_library.cc",
            "mpi_library.h",
            "mpi_transport.cc",
        ],
    ),
    hdrs = ["mpi_transport.h"],
    deps = [
        ":argument_checks",
        ":pieces",
        ":transport",
        "//third_party:mpi",
    ],
)

cc_library(
    name = "host_collectives",
    srcs = ["host_collectives.cc"],
    hdrs = ["host_collectives.h"],
    deps = [
        ":pieces",
        ":transport",
        "//base:host_stream",
    ],
)
