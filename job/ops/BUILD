load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "ops",
    srcs = [
        "attention.cc",
        "batch_norm.cc",
        "builder.cc",
        "checks.cc",
        "contract.cc",
        "contraction_order.cc",
        "einsum.cc",
        "einsum_equation.cc",
        "elementwise.cc",
        "embedding.cc",
        "images.cc",
        "indexing.cc",
        "logic.cc",
        "loss.cc",
        "matmul.cc",
        "normalization.cc",
        "reduction.cc",
        "registry.cc",
        "rotary.cc",
        "selection.cc",
        "shape.cc",
        "step.cc",
    ],
    hdrs = [
        "builder.h",
        "checks.h",
        "contraction_order.h",
        "einsum_equation.h",
        "registry.h",
    ],
    deps = [
        "//base",
        "//job:attributes",
        "//job/graph",
        "//third_party:abseil",
        "//third_party:xxhash",
    ],
)
