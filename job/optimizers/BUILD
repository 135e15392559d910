load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "optimizers",
    srcs = unity(
        name = "optimizers",
        srcs = [
            "fused.cc",
            "groups.cc",
            "muon.cc",
            "settings.cc",
            "update.cc",
        ],
    ),
    hdrs = [
        "groups.h",
        "require.h",
        "rule.h",
        "settings.h",
        "update.h",
    ],
    deps = [
        ":state_names",
        "//base",
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/ops",
    ],
)

cc_library(
    name = "state_names",
    hdrs = ["state_names.h"],
    deps = ["//third_party:abseil"],
)
