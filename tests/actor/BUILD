load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "allocation_counter",
    testonly = True,
    srcs = ["allocation_counter.cc"],
    hdrs = ["allocation_counter.h"],
    visibility = ["//tests:__subpackages__"],
    alwayslink = True,
)

cc_library(
    name = "deferred_stream",
    testonly = True,
    srcs = ["deferred_stream.cc"],
    hdrs = ["deferred_stream.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//base:host_stream"],
)

cc_test(
    name = "actor_test",
    size = "small",
    srcs = [
        "protocol_test.cc",
        "random_program.cc",
        "random_program.h",
        "runner_test.cc",
    ],
    deps = [
        ":allocation_counter",
        ":deferred_stream",
        "//actor:protocol",
        "//actor:runner",
        "//base:host_stream",
        "//third_party:gtest",
    ],
)
