load("//tools:defs.bzl", "jax_ext_cc_library", "jax_ext_cc_test")

jax_ext_cc_library(
    name = "testing",
    testonly = True,
    srcs = ["testing.cc"],
    hdrs = ["testing.h"],
    visibility = ["//tests:__subpackages__"],
)

jax_ext_cc_library(
    name = "thread_pools",
    testonly = True,
    hdrs = ["thread_pools.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//jaxlib_ext/cpu:parallel"],
)

jax_ext_cc_test(
    name = "parallel_test",
    srcs = ["parallel_test.cc"],
    deps = [
        ":thread_pools",
        "//jaxlib_ext/cpu:parallel",
    ],
)

jax_ext_cc_test(
    name = "memory_test",
    srcs = ["memory_test.cc"],
    deps = ["//jaxlib_ext/cpu:memory"],
)
