load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

# The time is in the code under test, so the sources here need only compile quickly.
COPTS = ["-Og"]

cc_library(
    name = "job_targets",
    testonly = True,
    srcs = ["job_targets.cc"],
    hdrs = ["targets.h"],
    copts = COPTS,
    deps = [
        "//base",
        "//job:compile",
        "//job/passes",
        "//job/report",
        "//job/search",
        "//third_party:abseil",
        "//third_party:protobuf",
    ],
)

cc_library(
    name = "parser_targets",
    testonly = True,
    srcs = ["parser_targets.cc"],
    hdrs = ["targets.h"],
    copts = COPTS,
    deps = [
        "//base",
        "//job/layout",
        "//job/ops",
        "//runtime/data",
        "//third_party:abseil",
    ],
)

cc_test(
    name = "mutation_test",
    size = "medium",
    srcs = ["mutation_test.cc"],
    copts = COPTS,
    data = ["//tests/input:format1"],
    deps = [
        ":job_targets",
        ":parser_targets",
        "//third_party:abseil",
        "//third_party:gtest",
    ],
)

# fuzz.sh builds it with Clang. Here it is only kept compiling.
cc_library(
    name = "libfuzzer_entry",
    testonly = True,
    srcs = [
        "libfuzzer_entry.cc",
        "targets.h",
    ],
    copts = COPTS,
    linkstatic = True,
    local_defines = ["TROUPE_FUZZ_GROUP=ParserTargets"],
    deps = ["//base"],
)
