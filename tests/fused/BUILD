load("//tools:defs.bzl", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "cases",
    testonly = True,
    srcs = [
        "__init__.py",
        "cases.py",
        "random_regions.py",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//jax_ext:fused",
        "//jax_ext:prims",
        "//tests/codegen:support",
    ],
)

jax_ext_test(
    name = "fused_api_test",
    platforms = [
        "cpu",
        "gpu_on_host",
    ],
    deps = [
        ":cases",
        "//jax_ext:nn",
    ],
)

jax_ext_test(
    name = "fused_arguments_test",
    platforms = ["cpu"],
    deps = [
        ":cases",
        "//jax_ext",
        "//tests/helpers:fresh_python",
    ] + py_deps("flax"),
)

[jax_ext_test(
    name = name,
    platforms = [
        "cpu",
        "cuda",
        "gpu_on_host",
    ] + (["no_native"] if name == "fused_order_test" else []),
    deps = [
        ":cases",
        "//jax_ext:nn",
    ],
) for name in ("fused_contract_test", "fused_order_test", "fused_views_test", "fused_windows_test")]

jax_ext_test(
    name = "fused_tiling_test",
    platforms = [
        "cuda",
        "gpu_on_host",
    ],
    deps = [":cases"],
)
