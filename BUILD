alias(
    name = "troupe",
    actual = "//launcher:troupe",
)
