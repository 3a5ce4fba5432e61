py_library(
    name = "nn",
    srcs = glob(["*.py"]),
    visibility = ["//jax_ext:__pkg__"],
    deps = [
        "//jax_ext/_src:compat",
        "//jax_ext/_src/fused",
        "//jax_ext/_src/prims",
    ],
)
