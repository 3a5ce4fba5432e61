load("//tools:defs.bzl", "jax_ext_test")

jax_ext_test(
    name = "check_test",
    platforms = ["cpu"],
    deps = ["//jax_ext:main"],
)
