load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "device",
    hdrs = [
        "device.h",
        "kernel.h",
        "random.h",
    ],
    deps = [
        "//base",
        "//job/kinds",
    ],
)
