load("@rules_cc//cc:defs.bzl", "cc_library")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "test_job",
    srcs = ["test_job.cc"],
    hdrs = ["test_job.h"],
    copts = ["-O1"],
    deps = [
        "//base",
        "//job/search",
        "//runtime/data",
        "//runtime/drivers",
        "//third_party:glog",
    ],
)

cc_library(
    name = "op_checks",
    srcs = ["op_checks.cc"],
    hdrs = ["op_checks.h"],
    copts = ["-O1"],
    deps = [
        ":test_job",
        "//third_party:gtest",
    ],
)

cc_library(
    name = "models",
    srcs = ["models.cc"],
    hdrs = ["models.h"],
    copts = ["-Og"],
    deps = [
        ":test_job",
        "//job/plan",
        "//job/report",
        "//runtime/drivers",
        "//tests/emulator:emulated_gpus",
    ],
)
