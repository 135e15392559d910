alias(
    name = "troupe",
    actual = "//launcher:troupe",
)

exports_files(
    ["README.md"],
    visibility = ["//tests/python:__pkg__"],
)
