load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "base",
    srcs = ["shape.cc"],
    hdrs = [
        "buffer.h",
        "dtype.h",
        "shape.h",
        "status.h",
        "stream.h",
    ],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "host_stream",
    srcs = ["host_stream.cc"],
    hdrs = ["host_stream.h"],
    copts = ["-O3"],
    deps = [
        ":base",
        "//third_party:highway",
    ],
)

cc_library(
    name = "nearest",
    srcs = ["nearest.cc"],
    hdrs = ["nearest.h"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "byte_size",
    srcs = ["byte_size.cc"],
    hdrs = ["byte_size.h"],
    deps = [":base"],
)

cc_library(
    name = "list_of",
    hdrs = ["list_of.h"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "notice",
    hdrs = ["notice.h"],
    deps = [":utf8"],
)

cc_library(
    name = "utf8",
    srcs = ["utf8.cc"],
    hdrs = ["utf8.h"],
    deps = ["//third_party:abseil"],
)
