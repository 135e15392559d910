load("@environment//:paths.bzl", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "subprocess",
    testonly = True,
    srcs = ["subprocess.cc"],
    hdrs = ["subprocess.h"],
    local_defines = ['TROUPE_MPIRUN=\\"%s/bin/mpirun\\"' % PREFIX],
    visibility = ["//tests:__subpackages__"],
)

cc_test(
    name = "comm_test",
    size = "medium",
    srcs = [
        "mpi_transport_test.cc",
        "ranks.cc",
        "ranks.h",
        "thread_transport_test.cc",
        "transport_test.cc",
    ],
    deps = [
        ":subprocess",
        "//base:host_stream",
        "//comm:host_collectives",
        "//comm:mpi_transport",
        "//comm:pieces",
        "//comm:thread_transport",
        "//tests/actor:allocation_counter",
        "//tests/actor:deferred_stream",
        "//third_party:gtest",
    ],
)
