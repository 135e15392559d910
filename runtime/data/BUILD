load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "data",
    srcs = unity(
        name = "data",
        srcs = [
            "atomic_file.cc",
            "data_files.cc",
            "data_notices.cc",
            "data_notices.h",
            "dataset.cc",
            "file_pattern.cc",
            "formats.cc",
            "gzip.cc",
            "image_folders.cc",
            "image_input.cc",
            "image_transform.cc",
            "input_data.cc",
            "input_data.h",
            "npy.cc",
            "numbering.cc",
            "safetensors.cc",
            "shuffle.cc",
            "text.cc",
            "tokenizer.cc",
        ],
    ),
    hdrs = [
        "atomic_file.h",
        "data_files.h",
        "dataset.h",
        "file_pattern.h",
        "formats.h",
        "gzip.h",
        "image_folders.h",
        "image_input.h",
        "image_transform.h",
        "npy.h",
        "numbering.h",
        "safetensors.h",
        "shuffle.h",
        "text.h",
        "tokenizer.h",
    ],
    deps = [
        ":image",
        ":input_file",
        ":stored_array",
        "//base",
        "//base:list_of",
        "//base:utf8",
        "//job:job_proto",
        "//runtime/cpu:threads",
        "//runtime/device",
        "//third_party:abseil",
        "//third_party:json",
        "//third_party:xxhash",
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
    name = "image",
    srcs = unity(
        name = "image",
        srcs = [
            "exif.cc",
            "image_decoding.cc",
            "image_resampling.cc",
        ],
    ),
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
    name = "stored_array",
    srcs = unity(
        name = "stored_array",
        srcs = [
            "elements.cc",
            "stored_array.cc",
        ],
    ),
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
