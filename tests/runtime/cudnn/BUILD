load("@cuda//:settings.bzl", "DRIVER_STUB", "NEEDS_CUDA")
load("@environment//:paths.bzl", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_test")

genrule(
    name = "driver_source",
    testonly = True,
    outs = ["driver.c"],
    cmd = "$(location write_driver.sh) %s/bin/x86_64-conda-linux-gnu-nm %s > $@" % (PREFIX, DRIVER_STUB),
    target_compatible_with = NEEDS_CUDA,
    tools = ["write_driver.sh"],
)

cc_binary(
    name = "libcuda.so.1",
    testonly = True,
    srcs = ["driver.c"],
    copts = ["-Wno-unused-parameter"],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
)

cc_test(
    name = "cudnn_test",
    size = "large",
    srcs = [
        "cudnn_test.cc",
        "deviceless.cc",
        "deviceless.h",
        # Linked, so that cuDNN finds it already loaded, also where there is a real driver.
        ":libcuda.so.1",
    ],
    copts = ["-Og"],
    data = [
        "//examples",
        "//examples:llama",
        "//examples:resnet50",
    ],
    env_inherit = ["LD_LIBRARY_PATH"],
    linkopts = [
        "-Wl,--undefined=cuInit",
        "-Wl,--enable-new-dtags",  # Lets LD_LIBRARY_PATH choose cuDNN.
    ] + ["-Wl,--wrap=cudnn" + name for name in [
        "BackendCreateDescriptor",
        "BackendExecute",
        "BackendSetAttribute",
        "Create",
        "Destroy",
        "GetStream",
        "GetVersion",
        "SetStream",
    ]],
    deps = [
        "//job/plan",
        "//runtime/cuda:cudnn_attention",
        "//runtime/cuda:cudnn_attention_header",
        "//runtime/cuda:device",
        "//tests/comm:subprocess",
        "//tests/emulator:cublaslt",
        "//tests/emulator:kernels",
        "//tests/support:models",
        "//third_party:gtest",
        "@cuda//:cudnn",
    ],
)
