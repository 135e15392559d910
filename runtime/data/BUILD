load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "dataset",
    srcs = [
        "dataset.cc",
        "input_data.cc",
        "input_data.h",
    ],
    hdrs = ["dataset.h"],
    deps = [
        ":data_files",
        ":file_pattern",
        ":image_input",
        ":shuffle",
        ":stored_array",
        "//base",
        "//job:job_proto",
    ],
)

cc_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        ":atomic_file",
        ":file_bytes",
        ":stored_array",
        "//base",
        "//third_party:json",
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
        ":file_bytes",
        ":stored_array",
        "//base",
    ],
)

cc_library(
    name = "file_bytes",
    srcs = ["file_bytes.cc"],
    hdrs = ["file_bytes.h"],
    deps = [
        "//base",
        "//third_party:zlib",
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
        ":file_bytes",
        ":file_pattern",
        ":image",
        ":shuffle",
        "//base",
        "//job:job_proto",
        "//runtime/cpu:threads",
    ],
)

cc_library(
    name = "image",
    srcs = [
        "image_decoding.cc",
        "image_resampling.cc",
    ],
    hdrs = [
        "image_decoding.h",
        "image_resampling.h",
    ],
    # At -O2, GCC does not vectorise a loop whose length it does not know.
    copts = ["-O3"],
    deps = [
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
    deps = ["//base"],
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
