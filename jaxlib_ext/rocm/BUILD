load("//tools:defs.bzl", "jax_ext_cc_library", "pybind_extension")
load("//tools:hooks.bzl", "ROCM_HEADERS")

package(default_visibility = [
    "//jaxlib_ext:__subpackages__",
    "//tests:__subpackages__",
])

jax_ext_cc_library(
    name = "miopen",
    srcs = ["miopen_vendor.cc"],
    hdrs = ["miopen_vendor.h"],
    deps = [
        "//jaxlib_ext/gpu:vendor",
        ROCM_HEADERS,
    ],
)

pybind_extension(
    name = "_rocm",
    srcs = ["module.cc"],
    deps = [
        ":miopen",
        "//jaxlib_ext/gpu:bind_vendor",
    ],
)

py_library(
    name = "rocm",
    srcs = ["__init__.py"],
    deps = [
        ":_rocm",
        "//jaxlib_ext:package",
    ],
)
