workspace(name = "troupe")

# Bazel asks for these three even when no rule needs them. Stand-ins keep the build offline.
local_repository(
    name = "rules_cc",
    path = "third_party/stand_ins/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/stand_ins/rules_python",
)

local_repository(
    name = "bazel_skylib",
    path = "third_party/stand_ins/bazel_skylib",
)

load("//third_party:environment.bzl", "environment_repository")

environment_repository(name = "environment")

load("//third_party/cuda:repository.bzl", "cuda_repository")

cuda_repository(name = "cuda")
