load("@cuda//:settings.bzl", "CUDA_FOUND", "NEEDS_CUDA")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

# The product's CUDA plug-in, with the stand-ins in place of NVIDIA's libraries and of nvcc.
cc_binary(
    name = "libtroupe_emulated_cuda.so",
    additional_linker_inputs = ["exports.map"],
    linkopts = [
        "-Wl,--no-undefined",
        "-Wl,--version-script=$(location exports.map)",
    ],
    linkshared = True,
    deps = [
        ":cublaslt",
        ":cudnn",
        ":kernels",
        ":nccl",
        "//runtime/cuda:plugin_entry",
    ],
)

# How a test loads that plug-in. It builds without CUDA.
cc_library(
    name = "emulated_gpus",
    srcs = ["emulated_gpus.cc"],
    hdrs = ["emulated_gpus.h"],
    copts = ["-Og"],
    data = [":libtroupe_emulated_cuda.so"] if CUDA_FOUND else [],
    defines = ["TROUPE_EMULATOR_BUILT=%s" % ("true" if CUDA_FOUND else "false")],
    deps = [
        ":settings",
        "//runtime/cuda:backend",
        "//third_party:gtest",
    ],
)

cc_test(
    name = "emulator_test",
    size = "small",
    srcs = ["emulator_test.cc"],
    copts = ["-Og"],
    deps = [
        ":cublaslt",
        ":cuda_runtime",
        "//third_party:gtest",
    ],
)

cc_library(
    name = "settings",
    srcs = ["settings.cc"],
    hdrs = ["settings.h"],
    deps = ["//base"],
)

cc_library(
    name = "cuda_runtime",
    srcs = [
        "cuda_runtime.cc",
        "grid.cc",
        "machine.cc",
        "memory.cc",
        "scheduler.cc",
    ],
    hdrs = [
        "device_code.h",
        "grid.h",
        "machine.h",
        "memory.h",
        "scheduler.h",
        "violation.h",
    ],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        ":settings",
        "//base",
        "//third_party:boost_context",
        "@cuda//:headers",
    ],
    alwayslink = True,
)

cc_library(
    name = "kernels",
    srcs = ["//runtime/cuda:kernel_sources"],
    copts = [
        "-xc++",
        "-includetests/emulator/device_code.h",
        "-Wno-unknown-pragmas",
        "-fno-strict-aliasing",  # Kernels read arrays as vectors, which nvcc allows.
        # A GPU faults on a misaligned access, and x86 mostly does not.
        "-fsanitize=alignment",
        "-fsanitize-trap=alignment",
    ],
    deps = [
        ":cuda_runtime",
        "//runtime/cuda:kernel_headers",
    ],
    alwayslink = True,
)

cc_library(
    name = "matrix",
    srcs = ["matrix.cc"],
    hdrs = ["matrix.h"],
    deps = [
        ":cuda_runtime",
        "//third_party:onednn",
    ],
)

cc_library(
    name = "cublaslt",
    srcs = ["cublaslt.cc"],
    deps = [
        ":cuda_runtime",
        ":matrix",
    ],
    alwayslink = True,
)

cc_library(
    name = "cudnn",
    srcs = [
        "convolution.cc",
        "convolution.h",
        "cudnn.cc",
        "cudnn_attention.cc",
    ],
    deps = [
        ":cuda_runtime",
        ":matrix",
        "//runtime/cuda:cudnn_attention_header",
    ],
    alwayslink = True,
)

cc_library(
    name = "nccl",
    srcs = [
        "mailboxes.cc",
        "mailboxes.h",
        "nccl.cc",
    ],
    linkopts = ["-lrt"],
    deps = [
        ":cuda_runtime",
        ":matrix",
    ],
    alwayslink = True,
)
