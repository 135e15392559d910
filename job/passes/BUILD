load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "autograd",
    srcs = ["autograd.cc"],
    hdrs = ["autograd.h"],
    deps = [
        ":prune",
        "//base",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "buckets",
    srcs = ["buckets.cc"],
    hdrs = ["buckets.h"],
    deps = [
        "//job/graph",
        "//job/layout:reshard",
        "//job/ops",
    ],
)

cc_library(
    name = "check_settings",
    srcs = ["check_settings.cc"],
    hdrs = ["check_settings.h"],
    deps = [
        "//base",
        "//job:job_proto",
        "//job/ops",
        "//job/optimizers",
        "//job/report:hardware",
    ],
)

cc_library(
    name = "choose_layouts",
    srcs = ["choose_layouts.cc"],
    hdrs = ["choose_layouts.h"],
    deps = [
        ":dictated_splits",
        ":loop_layouts",
        "//job/graph",
        "//job/layout:choose_signature",
        "//job/layout:reshard",
        "//job/ops",
    ],
)

cc_library(
    name = "decode",
    srcs = ["decode.cc"],
    hdrs = ["decode.h"],
    deps = [
        ":prune",
        ":results",
        ":time_split",
        "//base",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "expand",
    srcs = ["expand.cc"],
    hdrs = ["expand.h"],
    deps = [
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "held_out",
    srcs = ["held_out.cc"],
    hdrs = ["held_out.h"],
    deps = [
        ":prune",
        ":time_split",
        "//base",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "import",
    srcs = ["import.cc"],
    hdrs = ["import.h"],
    deps = [
        ":check_settings",
        ":import_layouts",
        ":import_ops",
        "//base",
        "//base:nearest",
        "//job/format",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "import_layouts",
    srcs = ["import_layouts.cc"],
    hdrs = ["import_layouts.h"],
    deps = [
        "//base",
        "//base:nearest",
        "//job/format",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "import_ops",
    srcs = ["import_ops.cc"],
    hdrs = ["import_ops.h"],
    deps = [
        ":import_layouts",
        ":named_sizes",
        ":prune",
        "//base",
        "//base:nearest",
        "//job:job_proto",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "loop_layouts",
    srcs = ["loop_layouts.cc"],
    hdrs = ["loop_layouts.h"],
    deps = [
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "micro_batch",
    srcs = ["micro_batch.cc"],
    hdrs = ["micro_batch.h"],
    deps = [
        ":time_split",
        "//base",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "named_sizes",
    srcs = ["named_sizes.cc"],
    hdrs = ["named_sizes.h"],
    deps = [
        "//base",
        "//base:nearest",
        "//job:job_proto",
    ],
)

cc_library(
    name = "optimizer",
    srcs = ["optimizer.cc"],
    hdrs = ["optimizer.h"],
    deps = [
        ":results",
        "//base",
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/optimizers",
    ],
)

cc_library(
    name = "precision",
    srcs = ["precision.cc"],
    hdrs = ["precision.h"],
    deps = [
        "//job:job_proto",
        "//job/graph",
        "//job/kinds",
        "//job/ops",
    ],
)

cc_library(
    name = "print",
    srcs = ["print.cc"],
    hdrs = ["print.h"],
    deps = [
        "//job/graph",
        "//job/ops",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "prune",
    srcs = ["prune.cc"],
    hdrs = ["prune.h"],
    deps = ["//job/graph"],
)

cc_library(
    name = "recompute",
    srcs = ["recompute.cc"],
    hdrs = ["recompute.h"],
    deps = ["//job/graph"],
)

cc_library(
    name = "reduce_gradients",
    srcs = ["reduce_gradients.cc"],
    hdrs = ["reduce_gradients.h"],
    deps = [
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "results",
    srcs = ["results.cc"],
    hdrs = ["results.h"],
    deps = [
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "shard_variables",
    srcs = ["shard_variables.cc"],
    hdrs = ["shard_variables.h"],
    deps = [
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "time_split",
    srcs = ["time_split.cc"],
    hdrs = ["time_split.h"],
    deps = [
        "//base",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "verify",
    srcs = ["verify.cc"],
    hdrs = ["verify.h"],
    deps = [
        "//base",
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "dictated_splits",
    srcs = ["dictated_splits.cc"],
    hdrs = ["dictated_splits.h"],
    deps = [
        "//job/graph",
        "//job/kinds",
        "//job/layout:choose_signature",
    ],
)

cc_library(
    name = "joint_products",
    srcs = ["joint_products.cc"],
    hdrs = ["joint_products.h"],
    deps = [
        "//job/graph",
        "//job/ops",
    ],
)

cc_library(
    name = "own_rows",
    srcs = ["own_rows.cc"],
    hdrs = ["own_rows.h"],
    deps = [
        "//job/graph",
        "//job/layout:reshard",
        "//job/ops",
    ],
)

cc_library(
    name = "unflatten_losses",
    srcs = ["unflatten_losses.cc"],
    hdrs = ["unflatten_losses.h"],
    deps = [
        ":results",
        "//job/graph",
        "//job/ops",
    ],
)
