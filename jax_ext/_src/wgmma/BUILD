load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "wgmma",
    srcs = glob(["*.py"]),
    visibility = [
        "//jax_ext:__pkg__",
        "//jax_ext/_src/hopper:__pkg__",
    ],
    deps = ["//jax_ext/_src:compat"] + py_deps("jax", "numpy"),
)
