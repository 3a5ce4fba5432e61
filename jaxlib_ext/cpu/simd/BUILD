load("//tools:defs.bzl", "jax_ext_cc_library", "simd_library")
load("//tools:hooks.bzl", "HIGHWAY")

package(default_visibility = [
    "//jaxlib_ext:__subpackages__",
    "//tests:__subpackages__",
])

simd_library(
    name = "instruction_sets",
    src = "instruction_sets.cc",
    hdrs = ["instruction_sets.h"],
)

jax_ext_cc_library(
    name = "math",
    textual_hdrs = ["math-inl.h"],
    deps = [HIGHWAY],
)
