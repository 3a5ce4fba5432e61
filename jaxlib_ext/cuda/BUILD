load("//tools:defs.bzl", "jax_ext_cc_library", "pybind_extension")
load("//tools:hooks.bzl", "CUDA_HEADERS")

package(default_visibility = [
    "//jaxlib_ext:__subpackages__",
    "//tests:__subpackages__",
])

jax_ext_cc_library(
    name = "cudnn",
    srcs = ["cudnn_vendor.cc"],
    hdrs = ["cudnn_vendor.h"],
    deps = [
        "//jaxlib_ext/gpu:vendor",
        CUDA_HEADERS,
    ],
)

pybind_extension(
    name = "_cuda",
    srcs = ["module.cc"],
    deps = [
        ":cudnn",
        "//jaxlib_ext/gpu:bind_vendor",
    ],
)

py_library(
    name = "cuda",
    srcs = ["__init__.py"],
    deps = [
        ":_cuda",
        "//jaxlib_ext:package",
    ],
)
