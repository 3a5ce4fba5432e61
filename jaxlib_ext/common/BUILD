load("//tools:defs.bzl", "jax_ext_cc_library")
load("//tools:hooks.bzl", "PYBIND11", "XLA_FFI")

package(default_visibility = [
    "//jaxlib_ext:__subpackages__",
    "//tests:__subpackages__",
])

jax_ext_cc_library(
    name = "base",
    hdrs = [
        "dtype.h",
        "int_math.h",
    ],
)

jax_ext_cc_library(
    name = "handler",
    srcs = ["handler.cc"],
    hdrs = ["handler.h"],
    deps = [
        ":base",
        XLA_FFI,
    ],
)

jax_ext_cc_library(
    name = "bind_handlers",
    hdrs = ["bind_handlers.h"],
    deps = [
        ":handler",
        PYBIND11,
    ],
)
