py_binary(
    name = "wheel_writer",
    srcs = ["wheel_writer.py"],
    visibility = ["//visibility:public"],
)
