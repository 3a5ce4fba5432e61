load("//tools:defs.bzl", "jax_ext_test")

jax_ext_test(
    name = "import_test",
    platforms = ["cpu"],
    deps = [
        "//jax_ext",
        "//tests/helpers:fresh_python",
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
    deps = ["//tests/helpers:fresh_python"],
)
