py_library(
    name = "check",
    visibility = ["//jax_ext:__subpackages__"],
)
