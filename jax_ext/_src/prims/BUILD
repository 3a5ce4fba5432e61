py_library(
    name = "prims",
    visibility = ["//jax_ext:__subpackages__"],
)

py_library(
    name = "lowerings",
    visibility = ["//jax_ext:__subpackages__"],
)
