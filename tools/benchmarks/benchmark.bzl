"""A benchmark program."""

load("//tools:hooks.bzl", "GPU_PLUGIN", "py_deps")

def benchmark(name):
    """Makes `<name>.py` and the files `<name>_*.py` a program."""
    native.py_binary(
        name = name,
        srcs = [name + ".py"] + native.glob([name + "_*.py"], allow_empty = True),
        data = [":fma_peak"],
        deps = [":timing", "//jax_ext"] + ([":rnn"] if name == "gpu" else []) +
               py_deps("equinox", "flax", "jax", "numpy", "optax", "tqdm") + GPU_PLUGIN,
    )
