load("//tools:defs.bzl", "simd_library")
load("//tools:hooks.bzl", "py_deps")
load(":benchmark.bzl", "benchmark")

package(default_visibility = [":__subpackages__"])

py_library(
    name = "timing",
    srcs = ["timing.py"],
)

py_library(
    name = "libraries_cases",
    srcs = ["libraries_cases.py"],
    visibility = ["//tests/scan:__pkg__"],
    deps = py_deps("equinox", "flax", "jax", "numpy", "optax"),
)

py_library(
    name = "fused_cases",
    srcs = ["fused_cases.py"],
    visibility = ["//tests/codegen:__pkg__"],
    deps = ["//jax_ext"] + py_deps("optax"),
)

py_library(
    name = "scan_cases",
    srcs = ["scan_cases.py"],
    visibility = ["//tests/codegen:__pkg__"],
    deps = py_deps("jax", "numpy"),
)

# <name>.py, with the files <name>_*.py beside it.
[benchmark(name = file.removesuffix(".py")) for file in glob(
    ["*.py"],
    exclude = [
        "*_*.py",
        "timing.py",
    ],
)]

simd_library(
    name = "fma_peak_main",
    src = "fma_peak.cc",
    deps = ["//jaxlib_ext/cpu:parallel"],
)

cc_binary(
    name = "fma_peak",
    deps = [":fma_peak_main"],
)
