load("//tools:defs.bzl", "jax_ext_cc_library")
load("//tools:hooks.bzl", "PYBIND11", "XLA_FFI")

package(default_visibility = [
    "//jaxlib_ext:__subpackages__",
    "//tests:__subpackages__",
])

# What an adapter implements, and what it needs for that.
jax_ext_cc_library(
    name = "vendor",
    srcs = ["dynamic_library.cc"],
    hdrs = [
        "dynamic_library.h",
        "rnn_problem.h",
        "status.h",
        "vendor.h",
    ],
    linkopts = ["-ldl"],
    deps = ["//jaxlib_ext/common:base"],
)

jax_ext_cc_library(
    name = "rnn_engine",
    srcs = ["rnn_engine.cc"],
    hdrs = [
        "lru_cache.h",
        "rnn_engine.h",
    ],
    deps = [":vendor"],
)

jax_ext_cc_library(
    name = "rnn_handlers",
    srcs = ["rnn_handlers.cc"],
    hdrs = ["rnn_handlers.h"],
    deps = [
        ":rnn_engine",
        "//jaxlib_ext/common:handler",
        XLA_FFI,
    ],
)

jax_ext_cc_library(
    name = "bind_vendor",
    srcs = ["bind_vendor.cc"],
    hdrs = ["bind_vendor.h"],
    deps = [
        ":rnn_engine",
        ":rnn_handlers",
        "//jaxlib_ext/common:bind_handlers",
        PYBIND11,
    ],
)
