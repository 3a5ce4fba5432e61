filegroup(
    name = "docs",
    srcs = glob(["*"]),
    visibility = ["//tests/system/docs:__pkg__"],
)
