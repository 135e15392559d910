load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_test(
    name = "mutation_test",
    size = "medium",
    srcs = [
        "job_targets.cc",
        "mutation_test.cc",
        "parser_targets.cc",
        "targets.h",
    ],
    # The time is in the code under test, so these need only compile quickly.
    copts = ["-Og"],
    data = ["//tests/input:format1"],
    deps = [
        "//base",
        "//job:compile",
        "//job/format",
        "//job/layout",
        "//job/ops",
        "//job/passes:import",
        "//job/report:forecast",
        "//job/search:annotate",
        "//runtime/data:data_files",
        "//runtime/data:safetensors",
        "//third_party:abseil",
        "//third_party:gtest",
        "//third_party:protobuf",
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
    copts = ["-Og"],
    linkstatic = True,
    local_defines = ["TROUPE_FUZZ_GROUP=ParserTargets"],
    deps = ["//base"],
)
