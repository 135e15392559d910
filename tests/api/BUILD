load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "api_test",
    size = "medium",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-Og"],
    data = ["//launcher:troupe"],
    # Ranks that share a GPU send through the transport whose traffic the tests count.
    env = {"CUDA_VISIBLE_DEVICES": "0"},
    deps = [
        "//api",
        "//api:internal",
        "//comm:mpi_transport",
        "//inspect:trace_file",
        "//job:compile",
        "//runtime/cpu:device",
        "//runtime/execute:rank",
        "//tests/comm:subprocess",
        "//tests/emulator:emulated_gpus",
        "//third_party:gtest",
    ],
)
