load("//tools:defs.bzl", "jax_ext_test")

# For CPU test targets only: its CUDA plugin lacks the run-time libraries.
py_library(
    name = "h100",
    testonly = True,
    srcs = [
        "__init__.py",
        "h100.py",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools/benchmarks:__pkg__",
    ],
    deps = [
        "//tests/helpers:test_util",
        "@jax_ext_pypi_cuda_compiler//:packages",
    ],
)

jax_ext_test(
    name = "h100_test",
    platforms = ["cpu"],
    deps = [":h100"],
)
