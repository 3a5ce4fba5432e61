py_library(
    name = "layers",
    visibility = ["//jax_ext:__subpackages__"],
)
