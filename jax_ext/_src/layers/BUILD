# Flax and Equinox are optional: whoever uses a layer depends on its library.
py_library(
    name = "layers",
    srcs = glob(["*.py"]),
    visibility = ["//jax_ext:__pkg__"],
    deps = ["//jax_ext/_src/rnn"],
)
