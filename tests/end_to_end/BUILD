load("@rules_cc//cc:defs.bzl", "cc_test")

cc_test(
    name = "end_to_end_test",
    size = "medium",
    srcs = [
        "basic_ops_test.cc",
        "command_test.cc",
        "fusion_test.cc",
        "gpu_test.cc",
        "layouts_test.cc",
        "loop_test.cc",
        "precision_test.cc",
        "property_test.cc",
        "session_test.cc",
        "training_test.cc",
    ],
    # The time is in the code under test, so these need only compile quickly.
    copts = ["-Og"],
    data = ["//launcher:troupe"],
    deps = [
        "//job:compile",
        "//job/lower",
        "//job/plan",
        "//runtime/cpu:threads",
        "//runtime/drivers:generate",
        "//runtime/drivers:run",
        "//runtime/session",
        "//tests/actor:allocation_counter",
        "//tests/comm:subprocess",
        "//tests/emulator:emulated_gpus",
        "//tests/support:models",
        "//tests/support:op_checks",
        "//tests/support:test_job",
        "//third_party:abseil",
        "//third_party:gtest",
        "//third_party:json",
    ],
)
