load("//tools:defs.bzl", "jax_ext_cc_library", "simd_library")

package(default_visibility = [
    "//jaxlib_ext/cpu:__pkg__",
    "//tests:__subpackages__",
    "//tools/benchmarks:__pkg__",
])

jax_ext_cc_library(
    name = "problem",
    hdrs = [
        "problem.h",
        "record.h",
    ],
    deps = ["//jaxlib_ext/common:base"],
)

simd_library(
    name = "cells",
    src = "cells.cc",
    hdrs = ["cells.h"],
    deps = [
        ":problem",
        "//jaxlib_ext/cpu/simd:math",
        "//jaxlib_ext/cpu/simd:table",
    ],
)

jax_ext_cc_library(
    name = "kernels",
    srcs = [
        "arena.h",
        "backward.cc",
        "forward.cc",
        "forward_weights.h",
        "loops.h",
        "plan.cc",
        "sequence.h",
        "states.h",
        "walk.cc",
        "walk.h",
        "weight_sums.h",
    ],
    hdrs = [
        "kernels.h",
        "networks.h",
        "plan.h",
    ],
    deps = [
        ":cells",
        ":problem",
        "//jaxlib_ext/cpu:machine",
        "//jaxlib_ext/cpu:memory",
        "//jaxlib_ext/cpu:parallel",
        "//jaxlib_ext/cpu/simd:gemm",
        "//jaxlib_ext/cpu/simd:rows",
        "//jaxlib_ext/cpu/simd:table",
    ],
)

jax_ext_cc_library(
    name = "handlers",
    srcs = [
        "buffers.h",
        "handlers.cc",
    ],
    deps = [
        ":kernels",
        "//jaxlib_ext/common:handler",
        "//jaxlib_ext/cpu:xla_thread_pool",
        "//jaxlib_ext/cpu/simd:gemm",
    ],
    alwayslink = True,
)
