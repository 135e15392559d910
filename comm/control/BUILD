load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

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
    name = "watch",
    srcs = ["watch.cc"],
    hdrs = ["watch.h"],
    deps = [
        ":control_proto",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "watched_transport",
    srcs = ["watched_transport.cc"],
    hdrs = ["watched_transport.h"],
    deps = [
        "//comm:pieces",
        "//comm:transport",
    ],
)

cc_library(
    name = "control_plane",
    srcs = ["control_plane.cc"],
    hdrs = ["control_plane.h"],
    deps = [
        ":switchboard",
        ":watch",
        ":watched_transport",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
    ],
)
