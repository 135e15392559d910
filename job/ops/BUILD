load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "ops",
    srcs = [
        "attention.cc",
        "builder.cc",
        "checks.cc",
        "elementwise.cc",
        "embedding.cc",
        "loss.cc",
        "matmul.cc",
        "normalization.cc",
        "reduction.cc",
        "registry.cc",
        "shape.cc",
        "step.cc",
    ],
    hdrs = [
        "builder.h",
        "checks.h",
        "registry.h",
    ],
    deps = [
        "//base",
        "//job/graph",
        "//third_party:abseil",
        "//third_party:xxhash",
    ],
)
