load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = ["//tests/job/ops:__pkg__"])

# Generated code lacks the schema's comments.
genrule(
    name = "schema",
    srcs = ["//job:ops.proto"],
    outs = ["schema.binpb"],
    cmd = "$(location @environment//:protoc) --include_source_info --descriptor_set_out=$@ $<",
    tools = ["@environment//:protoc"],
)

cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    data = [":schema"],
    deps = [
        "//base",
        "//job/kinds",
        "//job/ops",
        "//third_party:abseil",
        "//third_party:protobuf",
    ],
)

cc_binary(
    name = "print",
    srcs = ["print.cc"],
    deps = [":reference"],
)
