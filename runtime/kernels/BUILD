load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

# What every device works out before it runs a kernel.
cc_library(
    name = "kernels",
    srcs = unity(
        name = "kernels",
        srcs = glob(["*.cc"]),
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//base",
        "//job/kinds",
        "//runtime/device",
    ],
)
