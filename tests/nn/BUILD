load("//tools:defs.bzl", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

jax_ext_test(
    name = "nn_functions_test",
    srcs = [
        "__init__.py",
        "nn_functions_test.py",
    ],
    platforms = [
        "cpu",
        "cuda",
        "gpu_on_host",
    ],
    deps = [
        "//jax_ext:nn",
        "//jax_ext:prims",
        "//tests/codegen:support",
    ] + py_deps("optax"),
)
