load("//tools:defs.bzl", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

jax_ext_test(
    name = "nn_functions_test",
    srcs = [
        "__init__.py",
        "nn_functions_test.py",
    ],
    platforms = ["cpu"],
    deps = [
        "//jax_ext:nn",
        "//jax_ext:prims",
    ] + py_deps("optax"),
)
