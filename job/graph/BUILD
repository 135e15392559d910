load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "graph",
    srcs = ["graph.cc"],
    hdrs = [
        "graph.h",
        "loop.h",
    ],
    deps = [
        "//base",
        "//job/kinds",
        "//job/layout",
    ],
)
