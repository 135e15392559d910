load("@cuda//:settings.bzl", "CUDA_FOUND")
load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "cuda_test",
    size = "medium",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-O1"],  # Tables of cases are slow to optimise.
    env_inherit = [
        "CUDA_VISIBLE_DEVICES",
        "LD_LIBRARY_PATH",
    ],
    local_defines = ["TROUPE_CUDA_BUILT=%s" % ("true" if CUDA_FOUND else "false")],
    deps = [
        "//base:host_stream",
        "//comm:mpi_transport",
        "//comm:pieces",
        "//comm:thread_transport",
        "//runtime/cuda:backend",
        "//tests/comm:subprocess",
        "//tests/runtime/kernels:cases",
        "//third_party:gtest",
    ],
)
