load("//tools:hooks.bzl", "py_deps")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

py_library(
    name = "test_util",
    srcs = [
        "__init__.py",
        "test_util.py",
    ],
    deps = [
        "//jax_ext:core",
        "//tests:package",
    ] + py_deps("absl", "jax", "numpy"),
)

py_library(
    name = "fresh_python",
    srcs = [
        "fresh_python.py",
        "probe.py",
    ],
)
