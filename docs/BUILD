exports_files(
    ["ops.md"],
    visibility = ["//tests/job/ops:__pkg__"],
)
