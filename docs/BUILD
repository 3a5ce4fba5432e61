filegroup(
    name = "docs",
    srcs = glob(["*"]),
    visibility = ["//tests/docs:__pkg__"],
)
