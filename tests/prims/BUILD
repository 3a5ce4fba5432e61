load("//tools:defs.bzl", "jax_ext_cc_test", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "util",
    testonly = True,
    srcs = [
        "__init__.py",
        "util.py",
    ],
    deps = [
        "//jax_ext:prims",
        "//tests/helpers:test_util",
    ] + py_deps("flax"),
)

[jax_ext_test(
    name = name,
    deps = [":util"],
) for name in [
    "fma_test",
    "index_put_test",
    "online_softmax_test",
    "prims_handlers_test",
    "random_test",
    "stride_order_test",
]]

jax_ext_test(
    name = "max_pool_test",
    deps = [
        ":util",
        "//jax_ext:nn",
    ],
)

jax_ext_cc_test(
    name = "prims_kernels_test",
    srcs = ["prims_kernels_test.cc"],
    deps = [
        "//jaxlib_ext/cpu/prims:pool",
        "//jaxlib_ext/cpu/prims:random",
        "//jaxlib_ext/cpu/prims:softmax",
        "//jaxlib_ext/cpu/simd:instruction_sets",
        "//tests/cc:thread_pools",
    ],
)
