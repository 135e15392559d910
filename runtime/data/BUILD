load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "dataset",
    srcs = [
        "data_notices.cc",
        "data_notices.h",
        "dataset.cc",
        "input_data.cc",
        "input_data.h",
    ],
    hdrs = ["dataset.h"],
    deps = [
        ":data_files",
        ":file_pattern",
        ":image_input",
        ":numbering",
        ":shuffle",
        ":stored_array",
        "//base",
        "//base:list_of",
        "//base:utf8",
        "//job:job_proto",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        ":atomic_file",
        ":input_file",
        ":stored_array",
        "//base",
        "//third_party:json",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "atomic_file",
    srcs = ["atomic_file.cc"],
    hdrs = ["atomic_file.h"],
    deps = ["//base"],
)

cc_library(
    name = "data_files",
    srcs = [
        "data_files.cc",
        "formats.cc",
        "npy.cc",
        "text.cc",
    ],
    hdrs = [
        "data_files.h",
        "formats.h",
        "npy.h",
        "text.h",
    ],
    deps = [
        ":gzip",
        ":input_file",
        ":stored_array",
        "//base",
        "//base:utf8",
    ],
)

cc_library(
    name = "gzip",
    srcs = ["gzip.cc"],
    hdrs = ["gzip.h"],
    deps = [
        ":input_file",
        "//base",
        "//third_party:zlib",
    ],
)

cc_library(
    name = "input_file",
    srcs = ["input_file.cc"],
    hdrs = ["input_file.h"],
    deps = [
        "//base",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "numbering",
    srcs = ["numbering.cc"],
    hdrs = ["numbering.h"],
    deps = [
        ":safetensors",
        "//base",
        "//base:utf8",
    ],
)

cc_library(
    name = "file_pattern",
    srcs = ["file_pattern.cc"],
    hdrs = ["file_pattern.h"],
    deps = ["//base"],
)

cc_library(
    name = "image_input",
    srcs = [
        "image_folders.cc",
        "image_input.cc",
        "image_transform.cc",
    ],
    hdrs = [
        "image_folders.h",
        "image_input.h",
        "image_transform.h",
    ],
    deps = [
        ":file_pattern",
        ":image",
        ":input_file",
        ":shuffle",
        "//base",
        "//base:list_of",
        "//base:utf8",
        "//job:job_proto",
        "//runtime/cpu:threads",
        "//third_party:xxhash",
    ],
)

cc_library(
    name = "image",
    srcs = [
        "exif.cc",
        "image_decoding.cc",
        "image_resampling.cc",
    ],
    hdrs = [
        "exif.h",
        "image_decoding.h",
        "image_resampling.h",
    ],
    # At -O2, GCC does not vectorise a loop whose length it does not know.
    copts = ["-O3"],
    deps = [
        ":stored_array",
        "//base",
        "//third_party:jpeg",
        "//third_party:png",
    ],
)

cc_library(
    name = "shuffle",
    srcs = ["shuffle.cc"],
    hdrs = ["shuffle.h"],
    deps = ["//runtime/device"],
)

cc_library(
    name = "stored_array",
    srcs = [
        "elements.cc",
        "stored_array.cc",
    ],
    hdrs = [
        "elements.h",
        "stored_array.h",
    ],
    copts = ["-O3"],
    deps = [
        ":input_file",
        "//base",
    ],
)

cc_library(
    name = "tokenizer",
    srcs = ["tokenizer.cc"],
    hdrs = ["tokenizer.h"],
    deps = [
        ":dataset",
        "//base",
        "//job:job_proto",
        "//third_party:abseil",
    ],
)
