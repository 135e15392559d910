load("@cuda//:settings.bzl", "CUDA_FOUND", "NEEDS_CUDA")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//third_party/cuda:nvcc.bzl", "cuda_library")

# The only target here that programs link. It builds without CUDA.
cc_library(
    name = "backend",
    srcs = [
        "cuda_backend.cc",
        "plugin.cc",
    ],
    hdrs = [
        "cuda_backend.h",
        "plugin.h",
    ],
    data = [":libtroupe_cuda.so"] if CUDA_FOUND else [],
    linkopts = ["-ldl"],
    visibility = ["//runtime:users"],
    deps = [":interface"],
)

# What a program and the plug-in share.
cc_library(
    name = "interface",
    hdrs = [
        "cuda_backend.h",
        "plugin.h",
    ],
    deps = [
        "//base",
        "//comm:transport",
        "//runtime/device",
    ],
)

cc_library(
    name = "profiled_stream",
    hdrs = ["profiled_stream.h"],
    visibility = ["//runtime:users"],
    deps = ["//base"],
)

cc_binary(
    name = "libtroupe_cuda.so",
    srcs = ["plugin_entry.cc"],
    additional_linker_inputs = ["exports.map"],
    linkopts = [
        "-Wl,--no-undefined",
        "-Wl,--version-script=$(location exports.map)",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":device",
        ":interface",
        ":launch",
        ":stream",
        "//comm/nccl",
    ],
)

cc_library(
    name = "launch",
    srcs = [
        "cuda_status.cc",
        "launch.cc",
    ],
    hdrs = [
        "cuda_status.h",
        "grid.cuh",
        "launch.h",
    ],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        "//base",
        "@cuda//:runtime",
    ],
)

cuda_library(
    name = "term_adder",
    srcs = ["term_adder.cu"],
    hdrs = ["term_adder.h"],
    deps = [":launch"],
)

cc_library(
    name = "stream",
    srcs = [
        "cuda_memory.cc",
        "cuda_stream.cc",
        "cuda_timer.cc",
        "cuda_timer.h",
    ],
    hdrs = [
        "cuda_memory.h",
        "cuda_stream.h",
    ],
    deps = [
        ":launch",
        ":profiled_stream",
        ":term_adder",
        "//runtime/device",
    ],
)

cuda_library(
    name = "kernels",
    srcs = glob(
        ["*.cu"],
        exclude = ["term_adder.cu"],
    ),
    hdrs = [
        "element_types.h",
        "families.h",
    ] + glob(
        ["*.cuh"],
        exclude = ["grid.cuh"],
    ),
    deps = [
        ":launch",
        "//runtime/kernels",
    ],
)

cc_library(
    name = "cudnn_attention",
    srcs = ["cudnn_attention.cc"],
    hdrs = ["cudnn_attention.h"],
    copts = ["-Og"],  # It runs before step 1, and optimising the frontend takes a minute.
    target_compatible_with = NEEDS_CUDA,
    deps = [
        "//base",
        "//runtime/kernels",
        "@cuda//:cudnn_frontend",
    ],
)

cc_library(
    name = "device",
    srcs = [
        "attention.cc",
        "convolution.cc",
        "cublas_gemm.cc",
        "cublas_gemm.h",
        "cuda_device.cc",
        "cuda_graph.cc",
        "cuda_graph.h",
        "cudnn_convolution.cc",
        "cudnn_convolution.h",
        "cudnn_descriptor.cc",
        "cudnn_descriptor.h",
        "cudnn_library.h",
        "library_call.cc",
        "library_call.h",
        "matmul.cc",
    ],
    hdrs = ["cuda_device.h"],
    deps = [
        ":cudnn_attention",
        ":kernels",
        ":launch",
        ":stream",
        "//runtime/kernels",
        "@cuda//:cublaslt",
        "@cuda//:cudnn",
    ],
)
