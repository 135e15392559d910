load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = [
    "//api:__subpackages__",
    "//comm:__subpackages__",
    "//launcher:__subpackages__",
    "//runtime:__subpackages__",
    "//tests:__subpackages__",
])

protobuf_library(
    name = "control_proto",
    source = "control.proto",
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    deps = [
        "//base",
        "//comm:transport",
    ],
)

# The only user of Boost.Asio, which is all headers.
cc_library(
    name = "switchboard",
    srcs = ["switchboard.cc"],
    hdrs = ["switchboard.h"],
    # Asio has memory fences, which ThreadSanitizer does not follow. It also has a lock, which it does.
    copts = ["-Wno-tsan"],
    local_defines = ["BOOST_ASIO_NO_DEPRECATED"],
    deps = [
        ":address",
        "//base",
    ],
)

cc_library(
    name = "control",
    srcs = unity(
        name = "control",
        srcs = [
            "control_plane.cc",
            "watch.cc",
            "watched_transport.cc",
        ],
    ),
    hdrs = [
        "control_plane.h",
        "watch.h",
        "watched_transport.h",
    ],
    deps = [
        ":control_proto",
        ":switchboard",
        "//base",
        "//comm:host_collectives",
        "//comm:pieces",
        "//comm:transport",
        "//third_party:abseil",
    ],
)
