load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "cpu_test",
    srcs = [
        "cpu_device_test.cc",
        "host_test.cc",
    ],
    deps = [
        "//job/ops",
        "//runtime/cpu:device",
        "//runtime/cpu:host_limits",
        "//runtime/cpu:threads",
        "//runtime/kernels",
        "//tests/runtime/kernels:cases",
        "//third_party:gtest",
        "//third_party:highway",
    ],
)
