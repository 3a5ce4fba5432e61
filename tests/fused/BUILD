load("//tools:defs.bzl", "jax_ext_cc_test", "jax_ext_test")

py_library(
    name = "cases",
    testonly = True,
    srcs = [
        "__init__.py",
        "cases.py",
        "random_regions.py",
    ],
    deps = [
        "//jax_ext:fused",
        "//jax_ext:prims",
    ],
)

jax_ext_test(
    name = "fused_api_test",
    platforms = ["cpu"],
    deps = [":cases"],
)

jax_ext_test(
    name = "fused_cpu_test",
    platforms = ["cpu"],
    deps = [":cases"],
)

jax_ext_cc_test(
    name = "plan_test",
    srcs = ["plan_test.cc"],
    deps = [
        "//jaxlib_ext/cpu/fused:handlers",
        "//jaxlib_ext/cpu/simd:instruction_sets",
        "//tests/cc:thread_pools",
    ],
)

jax_ext_test(
    name = "fused_gpu_test",
    srcs = [
        "fused_gpu_test.py",
        "gpu_model.py",
    ],
    platforms = ["cpu"],
    deps = [
        ":cases",
        "//jax_ext:nn",
        "//tests/h100",
    ],
)
