py_library(
    name = "hopper",
    visibility = ["//jax_ext:__subpackages__"],
)
