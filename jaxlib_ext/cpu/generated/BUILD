load("//tools:defs.bzl", "jax_ext_cc_library")

package(default_visibility = [
    "//jaxlib_ext/cpu:__pkg__",
    "//tests:__subpackages__",
])

jax_ext_cc_library(
    name = "code",
    srcs = ["code.cc"],
    hdrs = ["code.h"],
)

jax_ext_cc_library(
    name = "level",
    srcs = ["level.cc"],
    hdrs = ["level.h"],
    deps = ["//jaxlib_ext/cpu/simd:instruction_sets"],
)

jax_ext_cc_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = ["library.h"],
    deps = [
        "//jaxlib_ext/common:base",
        "//jaxlib_ext/cpu:parallel",
        "//jaxlib_ext/cpu/simd:gemm",
    ],
)

jax_ext_cc_library(
    name = "kernel",
    srcs = ["kernel.cc"],
    hdrs = ["kernel.h"],
    deps = [
        ":code",
        ":level",
        ":library",
        "//jaxlib_ext/common:handler",
    ],
)

jax_ext_cc_library(
    name = "guard_pages",
    srcs = ["guard_pages.cc"],
    hdrs = ["guard_pages.h"],
    deps = [
        ":kernel",
        "//jaxlib_ext/common:base",
        "//jaxlib_ext/common:handler",
        "//jaxlib_ext/cpu:parallel",
    ],
)

jax_ext_cc_library(
    name = "run",
    srcs = ["run.cc"],
    hdrs = ["run.h"],
    deps = [
        ":guard_pages",
        ":kernel",
        "//jaxlib_ext/common:base",
        "//jaxlib_ext/common:handler",
        "//jaxlib_ext/cpu:memory",
        "//jaxlib_ext/cpu:parallel",
    ],
)

jax_ext_cc_library(
    name = "handlers",
    srcs = ["handler.cc"],
    deps = [
        ":kernel",
        ":run",
        "//jaxlib_ext/common:handler",
        "//jaxlib_ext/cpu:xla_thread_pool",
    ],
    alwayslink = True,
)
