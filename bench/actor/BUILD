load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "actor_benchmark",
    srcs = ["actor_benchmark.cc"],
    deps = [
        "//actor:runner",
        "//base:host_stream",
        "//third_party:benchmark",
    ],
)
