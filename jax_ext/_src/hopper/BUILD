load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "hopper",
    srcs = glob(["*.py"]),
    visibility = ["//jax_ext:__pkg__"],
    deps = [
        "//jax_ext/_src:compat",
        "//jax_ext/_src/lax_utils",
        "//jax_ext/_src/wgmma",
    ] + py_deps("jax", "numpy"),
)
