load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "device",
    srcs = ["cpu_device.cc"],
    hdrs = ["cpu_device.h"],
    deps = [
        ":host_limits",
        ":kernels",
        ":parallel",
        "//base:host_stream",
        "//runtime/device",
    ],
)

cc_library(
    name = "threads",
    srcs = ["threads.cc"],
    hdrs = ["threads.h"],
    deps = [
        ":host_limits",
        ":openmp",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "host_limits",
    srcs = ["host_limits.cc"],
    hdrs = ["host_limits.h"],
    deps = ["//base"],
)

cc_library(
    name = "parallel",
    srcs = ["parallel.cc"],
    hdrs = ["parallel.h"],
    visibility = ["//visibility:private"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "openmp",
    hdrs = ["openmp.h"],
    linkopts = ["-fopenmp"],
    visibility = ["//visibility:private"],
)

cc_library(
    name = "kernels",
    # Highway includes each of the sources in this list once more for every instruction set.
    srcs = [
        "arithmetic.cc",
        "attention.cc",
        "batch_norm.cc",
        "chain.cc",
        "convolution.h",
        "convolution_depthwise.cc",
        "convolution_unfolded.cc",
        "convolution_winograd.cc",
        "embedding.cc",
        "gemm.cc",
        "gemm.h",
        "kernel_body.h",
        "key_filter.h",
        "losses.cc",
        "normalization.cc",
        "onednn_product.h",
        "pooling.cc",
        "pooling_channels_last.cc",
        "reductions.cc",
        "training.cc",
    ] + unity(
        name = "kernels",
        srcs = [
            "conversions.cc",
            "convolution.cc",
            "copies.cc",
            "indexing.cc",
            "kernel_body.cc",
            "matmul.cc",
            "onednn_product.cc",
            "positions.cc",
            "rotary.cc",
            "routed_matmul.cc",
            "scans.cc",
            "sources.cc",
        ],
    ),
    hdrs = ["families.h"],
    # Each further instruction set would compile the kernels once more, for little gain.
    local_defines = [
        "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR)",
    ],
    textual_hdrs = glob(["*-inl.h"]),
    visibility = ["//visibility:private"],
    deps = [
        ":openmp",
        ":parallel",
        "//runtime/kernels",
        "//third_party:highway",
        "//third_party:onednn",
    ],
)
