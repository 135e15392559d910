load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//job:users"])

cc_library(
    name = "choose_signature",
    srcs = ["choose_signature.cc"],
    hdrs = ["choose_signature.h"],
    deps = [
        ":layout",
        ":reshard",
        ":sharding_rule",
    ],
)

cc_library(
    name = "layout",
    srcs = ["layout.cc"],
    hdrs = ["layout.h"],
    deps = [
        "//base",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "reshard",
    srcs = ["reshard.cc"],
    hdrs = ["reshard.h"],
    deps = [
        ":layout",
        "//base",
    ],
)

cc_library(
    name = "sharding_rule",
    srcs = ["sharding_rule.cc"],
    hdrs = ["sharding_rule.h"],
    deps = [
        ":layout",
        "//base",
    ],
)
