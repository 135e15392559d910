load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "kinds",
    srcs = unity(
        name = "kinds",
        srcs = glob(["*.cc"]),
    ),
    hdrs = glob(["*.h"]),
    textual_hdrs = ["scalar_table.inc"],
    deps = ["//base"],
)
