load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "calibrate",
    srcs = unity(
        name = "calibrate",
        srcs = [
            "calibrate.cc",
            "fit.cc",
            "probes.cc",
            "probes.h",
        ],
    ),
    hdrs = [
        "calibrate.h",
        "fit.h",
    ],
    deps = [
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//inspect:trace_file",
        "//job:job_proto",
        "//job/kinds",
        "//job/report:hardware",
        "//runtime:options_proto",
        "//runtime/data",
        "//runtime/drivers",
        "//third_party:abseil",
    ],
)
