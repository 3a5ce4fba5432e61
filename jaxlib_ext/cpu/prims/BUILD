load("//tools:defs.bzl", "jax_ext_cc_library", "simd_library")
load("//tools:hooks.bzl", "HIGHWAY")

package(default_visibility = ["//tests:__subpackages__"])

jax_ext_cc_library(
    name = "philox",
    textual_hdrs = ["philox-inl.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [HIGHWAY],
)

jax_ext_cc_library(
    name = "support",
    hdrs = ["tasks.h"],
    textual_hdrs = ["elements-inl.h"],
    deps = [
        "//jaxlib_ext/common:base",
        "//jaxlib_ext/cpu:memory",
        "//jaxlib_ext/cpu:parallel",
        "//jaxlib_ext/cpu/simd:load",
        HIGHWAY,
    ],
)

simd_library(
    name = "random",
    src = "random.cc",
    hdrs = ["random.h"],
    deps = [
        ":philox",
        ":support",
    ],
)

simd_library(
    name = "softmax",
    src = "softmax.cc",
    hdrs = ["softmax.h"],
    deps = [
        ":support",
        "//jaxlib_ext/cpu/simd:math",
    ],
)

jax_ext_cc_library(
    name = "pool",
    srcs = [
        "pool_backward.cc",
        "pool_forward.cc",
    ],
    hdrs = [
        "pool.h",
        "pool_shape.h",
    ],
    # Each includes itself once per Highway target.
    textual_hdrs = [
        "pool_backward.cc",
        "pool_forward.cc",
    ],
    deps = [":support"],
)

jax_ext_cc_library(
    name = "handlers",
    srcs = ["handlers.cc"],
    visibility = [
        "//jaxlib_ext/cpu:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":pool",
        ":random",
        ":softmax",
        "//jaxlib_ext/common:handler",
        "//jaxlib_ext/cpu:memory",
        "//jaxlib_ext/cpu:xla_thread_pool",
    ],
    alwayslink = True,
)
