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

# Only this target links NVIDIA's libraries and nvcc's objects. The others need no more than the
# headers, so that tests/emulator can link the same host code with its stand-ins.
cc_binary(
    name = "libtroupe_cuda.so",
    additional_linker_inputs = ["exports.map"],
    linkopts = [
        "-Wl,--enable-new-dtags",  # Lets LD_LIBRARY_PATH choose NVIDIA's libraries.
        "-Wl,--no-undefined",
        "-Wl,--version-script=$(location exports.map)",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":cudnn_attention",
        ":kernels",
        ":plugin_entry",
        "@cuda//:cublaslt",
        "@cuda//:cudnn",
        "@cuda//:nccl",
    ],
)

cc_library(
    name = "plugin_entry",
    srcs = [
        "library_versions.cc",
        "library_versions.h",
        "plugin_entry.cc",
    ],
    visibility = ["//tests/emulator:__pkg__"],
    deps = [
        ":device",
        ":interface",
        ":launch",
        ":stream",
        "//comm/nccl",
    ],
    alwayslink = True,
)

cc_library(
    name = "launch",
    srcs = [
        "cuda_status.cc",
        "launch.cc",
    ],
    hdrs = [
        "cuda_status.h",
        "launch.h",
    ],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        "//base",
        "@cuda//:headers",
    ],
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
        ":kernel_headers",
        ":launch",
        ":profiled_stream",
        "//runtime/device",
    ],
)

filegroup(
    name = "kernel_sources",
    srcs = glob(["*.cu"]),
    visibility = ["//tests/emulator:__pkg__"],
)

cc_library(
    name = "kernel_headers",
    hdrs = [
        "addend.h",
        "attention_stager.h",
        "counters.h",
        "element_types.h",
        "families.h",
        "term_adder.h",
    ] + glob(["*.cuh"]),
    visibility = ["//tests/emulator:__pkg__"],
    deps = [
        ":launch",
        "//runtime/kernels",
    ],
)

cuda_library(
    name = "kernels",
    srcs = [":kernel_sources"],
    deps = [":kernel_headers"],
)

cc_library(
    name = "cudnn_attention_header",
    hdrs = ["cudnn_attention.h"],
    target_compatible_with = NEEDS_CUDA,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//base",
        "//job/kinds",
        "@cuda//:headers",
    ],
)

cc_library(
    name = "cudnn_attention",
    srcs = ["cudnn_attention.cc"],
    copts = ["-Og"],  # It runs before step 1, and optimising the frontend takes a minute.
    visibility = ["//tests/runtime/cudnn:__pkg__"],
    deps = [
        ":cudnn_attention_header",
        "//base:byte_size",
        "@cuda//:cudnn_frontend",
    ],
    alwayslink = True,
)

cc_library(
    name = "device",
    srcs = [
        "attention.cc",
        "convolution.cc",
        "cublas_gemm.cc",
        "cublas_gemm.h",
        "cublas_tuner.cc",
        "cublas_tuner.h",
        "cuda_device.cc",
        "cuda_graph.cc",
        "cuda_graph.h",
        "cudnn_convolution.cc",
        "cudnn_convolution.h",
        "cudnn_descriptor.cc",
        "cudnn_descriptor.h",
        "cudnn_library.cc",
        "cudnn_library.h",
        "fallbacks.cc",
        "fallbacks.h",
        "library_call.cc",
        "library_call.h",
        "matmul.cc",
        "plan_cache.h",
    ],
    hdrs = ["cuda_device.h"],
    visibility = ["//tests/runtime/cudnn:__pkg__"],
    deps = [
        ":cudnn_attention_header",
        ":kernel_headers",
        ":launch",
        ":stream",
        "//base:byte_size",
        "//job/kinds",
        "//runtime/kernels",
    ],
)
