py_library(
    name = "wgmma",
    visibility = ["//jax_ext:__subpackages__"],
)
