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

cc_library(
    name = "wire",
    testonly = True,
    hdrs = ["wire.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//comm/control:switchboard"],
)

cc_test(
    name = "comm_test",
    size = "medium",
    srcs = [
        "control_plane_test.cc",
        "mpi_transport_test.cc",
        "ranks.cc",
        "ranks.h",
        "thread_transport_test.cc",
        "transport_test.cc",
        "watch_test.cc",
    ],
    # The time is in the code under test, so these need only compile quickly.
    copts = ["-Og"],
    deps = [
        ":subprocess",
        ":wire",
        "//base:host_stream",
        "//comm:host_collectives",
        "//comm:mpi_transport",
        "//comm:pieces",
        "//comm:thread_transport",
        "//comm/control",
        "//tests/actor:allocation_counter",
        "//tests/actor:deferred_stream",
        "//third_party:gtest",
    ],
)
