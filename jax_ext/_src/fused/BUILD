py_library(
    name = "fused",
    visibility = ["//jax_ext:__subpackages__"],
)

py_library(
    name = "lowerings",
    visibility = ["//jax_ext:__subpackages__"],
)
