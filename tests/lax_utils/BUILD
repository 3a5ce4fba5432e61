load("//tools:defs.bzl", "jax_ext_test")

[jax_ext_test(
    name = name,
    platforms = ["cpu"],
    deps = ["//jax_ext:lax_utils"],
) for name in [
    "explain_test",
    "make_prim_test",
    "standard_test",
]]
