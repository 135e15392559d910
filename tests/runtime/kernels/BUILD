load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "cases",
    testonly = True,
    srcs = [
        "cases.cc",
        "cases_elementwise.cc",
        "cases_fused.cc",
        "cases_images.cc",
        "cases_indexing.cc",
        "cases_layers.cc",
        "cases_training.cc",
        "check_kernel.cc",
        "kernel_case.cc",
        "reference.cc",
        "reference_elementwise.cc",
        "reference_fused.cc",
        "reference_images.cc",
        "reference_indexing.cc",
        "reference_layers.cc",
        "reference_training.cc",
    ],
    hdrs = [
        "case_list.h",
        "cases.h",
        "kernel_case.h",
        "reference.h",
    ],
    copts = ["-O1"],  # Tables of cases are slow to optimise.
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//job/ops",
        "//runtime/device",
        "//third_party:gtest",
    ],
)

cc_test(
    name = "planning_test",
    size = "small",
    srcs = ["planning_test.cc"],
    deps = [
        "//runtime/kernels",
        "//third_party:gtest",
    ],
)
