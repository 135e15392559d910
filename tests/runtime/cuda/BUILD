load("@cuda//:settings.bzl", "CUDA_FOUND", "NEEDS_CUDA")
load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "tests",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-Og"],  # Tables of cases are slow to optimise.
    local_defines = ["TROUPE_CUDA_BUILT=%s" % ("true" if CUDA_FOUND else "false")],
    deps = [
        "//base:host_stream",
        "//comm:mpi_transport",
        "//comm:pieces",
        "//comm:thread_transport",
        "//runtime/cuda:backend",
        "//tests/comm:subprocess",
        "//tests/emulator:emulated_gpus",
        "//tests/runtime/kernels:cases",
        "//third_party:gtest",
    ],
    alwayslink = True,
)

# On this machine's GPUs. It is also the GPU kit's test program.
cc_test(
    name = "cuda_test",
    size = "large",
    env_inherit = [
        "CUDA_VISIBLE_DEVICES",
        "LD_LIBRARY_PATH",
    ],
    visibility = ["//tests/tools:__pkg__"],
    deps = [":tests"],
)

cc_test(
    name = "emulated_test",
    size = "large",
    data = ["//tests/emulator:libtroupe_emulated_cuda.so"],
    env = {"TROUPE_CUDA_PLUGIN": "$(rootpath //tests/emulator:libtroupe_emulated_cuda.so)"},
    shard_count = 2,
    target_compatible_with = NEEDS_CUDA,
    deps = [":tests"],
)
