exports_files(
    [
        "concepts.md",
        "python.md",
        "tutorial.md",
    ],
    visibility = ["//tests/python:__pkg__"],
)

exports_files(
    ["ops.md"],
    visibility = ["//tests/job/ops:__pkg__"],
)
