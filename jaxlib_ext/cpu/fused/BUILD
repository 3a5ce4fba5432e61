load("//tools:defs.bzl", "jax_ext_cc_library", "simd_library")

package(default_visibility = [
    "//jaxlib_ext/cpu:__pkg__",
    "//tests:__subpackages__",
])

simd_library(
    name = "ops",
    src = "ops.cc",
    hdrs = [
        "ops.h",
        "types.h",
    ],
    textual_hdrs = [
        "arithmetic-inl.h",
        "functions-inl.h",
        "loops-inl.h",
    ],
    deps = [
        "//jaxlib_ext/cpu/prims:philox",
        "//jaxlib_ext/cpu/simd:load",
        "//jaxlib_ext/cpu/simd:math",
    ],
)

jax_ext_cc_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = ["plan.h"],
    deps = [":ops"],
)

jax_ext_cc_library(
    name = "interpreter",
    srcs = [
        "interpreter.cc",
        "layout.cc",
        "layout.h",
        "worker.cc",
        "worker.h",
    ],
    hdrs = ["interpreter.h"],
    deps = [
        ":plan",
        "//jaxlib_ext/cpu:memory",
        "//jaxlib_ext/cpu:parallel",
    ],
)

jax_ext_cc_library(
    name = "handlers",
    srcs = ["handler.cc"],
    hdrs = ["handler.h"],
    deps = [
        ":interpreter",
        "//jaxlib_ext/common:handler",
        "//jaxlib_ext/cpu:xla_thread_pool",
    ],
    alwayslink = True,
)
