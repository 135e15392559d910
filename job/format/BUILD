load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "format",
    srcs = unity(
        name = "format",
        srcs = [
            "job_file.cc",
            "job_outline.cc",
            "job_outline.h",
        ],
    ),
    hdrs = ["job_file.h"],
    deps = [
        "//base",
        "//base:nearest",
        "//job:job_proto",
        "//third_party:abseil",
        "//third_party:protobuf",
        "//third_party:utf8_validity",
    ],
)
