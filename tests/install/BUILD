load("//tools:defs.bzl", "jax_ext_test")

py_library(
    name = "fresh_python",
    testonly = True,
    srcs = [
        "__init__.py",
        "fresh_python.py",
        "probe.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

jax_ext_test(
    name = "import_test",
    platforms = ["cpu"],
    deps = [
        ":fresh_python",
        "//jax_ext",
    ],
)

jax_ext_test(
    name = "wheel_test",
    srcs = [
        "elf.py",
        "wheel_test.py",
    ],
    data = ["//jaxlib_ext:wheel"],
    env = {"WHEEL": "$(rootpath //jaxlib_ext:wheel)"},
    platforms = ["cpu"],
    deps = [":fresh_python"],
)
