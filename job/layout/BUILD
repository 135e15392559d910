load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

package(default_visibility = ["//job:users"])

cc_library(
    name = "layout",
    srcs = unity(
        name = "layout",
        srcs = [
            "choose_signature.cc",
            "layout.cc",
            "reshard.cc",
            "sharding_rule.cc",
        ],
    ),
    hdrs = [
        "choose_signature.h",
        "layout.h",
        "reshard.h",
        "sharding_rule.h",
    ],
    deps = [
        "//base",
        "//third_party:abseil",
    ],
)
