load("//tools:defs.bzl", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "import_case",
    testonly = True,
    srcs = [
        "__init__.py",
        "import_case.py",
    ],
    deps = [
        "//jax_ext:rnn",
        "//tests/helpers:test_util",
    ] + py_deps("equinox", "flax", "keras", "onnx", "onnxruntime", "safetensors", "scipy"),
)

[jax_ext_test(
    name = file.removesuffix(".py"),
    platforms = ["cpu"],
    deps = [":import_case"],
) for file in glob(["*_test.py"])]
