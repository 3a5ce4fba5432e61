load("//tools:defs.bzl", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

jax_ext_test(
    name = "layers_test",
    srcs = [
        "__init__.py",
        "layer_contract.py",
        "layers_test.py",
    ],
    platforms = ["cpu"],
    deps = [
        "//jax_ext:layers",
        "//jax_ext:rnn",
    ] + py_deps("equinox", "flax", "optax", "orbax"),
)
