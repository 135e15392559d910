load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "list_scheduler",
    srcs = [
        "in_flight.cc",
        "list_scheduler.cc",
    ],
    hdrs = [
        "in_flight.h",
        "list_scheduler.h",
    ],
)

cc_library(
    name = "schedule",
    srcs = [
        "chunks.cc",
        "phases.cc",
        "pipeline_model.cc",
        "pipeline_model.h",
        "timetable.cc",
        "weight_gradients.cc",
        "weight_gradients.h",
    ],
    hdrs = [
        "chunks.h",
        "phases.h",
        "timetable.h",
    ],
    deps = [
        ":list_scheduler",
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/ops",
        "//job/report:hardware",
    ],
)
