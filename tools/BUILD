package(default_visibility = ["//visibility:public"])

config_setting(
    name = "cuda",
    define_values = {"jax_ext_gpu": "cuda"},
)

config_setting(
    name = "rocm",
    define_values = {"jax_ext_gpu": "rocm"},
)
