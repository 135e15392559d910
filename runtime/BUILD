load("@rules_cc//cc:defs.bzl", "cc_library")
load("//third_party:protobuf.bzl", "protobuf_library")

package(default_visibility = [":users"])

package_group(
    name = "users",
    packages = [
        "//api/...",
        "//bench/...",
        "//launcher/...",
        "//runtime/...",
        "//tests/...",
    ],
)

protobuf_library(
    name = "options_proto",
    source = "options.proto",
)

cc_library(
    name = "arena",
    srcs = ["arena.cc"],
    hdrs = ["arena.h"],
    deps = [
        ":rank",
        "//base",
        "//base:byte_size",
        "//comm:host_collectives",
        "//job/plan:plan_proto",
        "//job/report:memory_advice",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "bound_plan",
    srcs = ["bound_plan.cc"],
    hdrs = ["bound_plan.h"],
    deps = [
        ":arena",
        ":fault_watch",
        ":rank",
        "//actor:runner",
        "//base",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/kernels",
        "//runtime/observe:trace",
    ],
)

cc_library(
    name = "evaluator",
    srcs = ["evaluator.cc"],
    hdrs = ["evaluator.h"],
    deps = [
        ":executor",
        "//base",
        "//runtime/data:dataset",
    ],
)

cc_library(
    name = "executor",
    srcs = ["executor.cc"],
    hdrs = ["executor.h"],
    deps = [
        ":bound_plan",
        "//actor:runner",
        "//base",
        "//comm:host_collectives",
        "//job/plan",
    ],
)

cc_library(
    name = "fault_watch",
    srcs = ["fault_watch.cc"],
    hdrs = ["fault_watch.h"],
    deps = [
        "//base",
        "//runtime/device",
    ],
)

cc_library(
    name = "first_values",
    srcs = ["first_values.cc"],
    hdrs = ["first_values.h"],
    deps = [
        ":arena",
        "//base",
        "//job/ops",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/data:safetensors",
        "//runtime/device",
        "//runtime/kernels",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "generate",
    srcs = ["generate.cc"],
    hdrs = ["generate.h"],
    deps = [
        ":executor",
        ":first_values",
        ":options_proto",
        ":run",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/passes:decode",
    ],
)

cc_library(
    name = "preflight",
    srcs = ["preflight.cc"],
    hdrs = ["preflight.h"],
    deps = [
        ":options_proto",
        "//base",
        "//comm:host_collectives",
        "//comm:transport",
        "//job/format",
        "//job/graph",
        "//job/kinds",
        "//runtime/data:dataset",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "rank",
    srcs = ["rank.cc"],
    hdrs = [
        "diagnostics.h",
        "rank.h",
    ],
    deps = [
        ":options_proto",
        "//base",
        "//base:host_stream",
        "//comm:host_collectives",
        "//comm:transport",
        "//job/kinds",
        "//job/plan:target",
        "//runtime/cpu:device",
        "//runtime/cpu:threads",
        "//runtime/cuda:backend",
        "//runtime/device",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "run",
    srcs = ["run.cc"],
    hdrs = ["run.h"],
    deps = [
        ":bound_plan",
        ":evaluator",
        ":first_values",
        ":gradient_watch",
        ":options_proto",
        ":preflight",
        ":tensor_file",
        "//base",
        "//base:byte_size",
        "//comm:host_collectives",
        "//comm:thread_transport",
        "//comm:transport",
        "//job:compile",
        "//job/format",
        "//job/lower",
        "//job/plan",
        "//runtime/checkpoint:checkpointer",
        "//runtime/cuda:backend",
        "//runtime/observe:progress",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "tensor_file",
    srcs = ["tensor_file.cc"],
    hdrs = ["tensor_file.h"],
    deps = [
        ":arena",
        ":rank",
        "//base",
        "//base:host_stream",
        "//comm:host_collectives",
        "//job/plan",
        "//job/plan:plan_proto",
        "//runtime/data:safetensors",
    ],
)

cc_library(
    name = "tokenizer",
    srcs = ["tokenizer.cc"],
    hdrs = ["tokenizer.h"],
    deps = [
        "//base",
        "//job:job_proto",
        "//runtime/data:dataset",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "gradient_watch",
    srcs = ["gradient_watch.cc"],
    hdrs = ["gradient_watch.h"],
    deps = [
        "//base",
        "//job/passes:results",
        "//job/plan:plan_proto",
    ],
)
