py_library(
    name = "lax_utils",
    srcs = glob(["*.py"]),
    visibility = ["//jax_ext:__subpackages__"],
    deps = ["//jax_ext/_src:compat"],
)
