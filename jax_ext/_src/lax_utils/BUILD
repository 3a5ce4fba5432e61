py_library(
    name = "lax_utils",
    srcs = glob(["*.py"]),
    visibility = [
        "//jax_ext:__pkg__",
        "//jax_ext/_src:__pkg__",
        "//jax_ext/_src/codegen:__pkg__",
        "//jax_ext/_src/hopper:__pkg__",
        "//jax_ext/_src/prims:__pkg__",
        "//jax_ext/_src/rnn:__subpackages__",
    ],
    deps = ["//jax_ext/_src:compat"],
)
