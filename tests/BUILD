load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "test_util",
    testonly = True,
    srcs = [
        "__init__.py",
        "test_util.py",
    ],
    visibility = [":__subpackages__"],
    deps = ["//jax_ext:core"] + py_deps("absl", "jax", "numpy"),
)
