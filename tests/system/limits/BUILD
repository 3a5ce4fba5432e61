load("//tools:defs.bzl", "jax_ext_test")

jax_ext_test(
    name = "limits_check",
    srcs = [
        "__init__.py",
        "limits_check.py",
    ],
    platforms = ["cpu"],
    tags = [
        "exclusive",
        "manual",
    ],
    deps = ["//jax_ext"],
)
