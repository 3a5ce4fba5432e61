load("//tools:defs.bzl", "jax_ext_cc_library")
load("//tools:hooks.bzl", "CUDA_HEADERS", "ROCM_HEADERS", "XLA_FFI")

package(
    default_testonly = True,
    default_visibility = ["//tests/rnn/backends:__pkg__"],
)

jax_ext_cc_library(
    name = "host_rnn",
    srcs = ["host_rnn.cc"],
    hdrs = ["host_rnn.h"],
    deps = ["//jaxlib_ext/common:base"],
)

# They export functions, and the toolchain hides those of a library.
_SHARED_SOURCES = [
    "ledger.cc",
    "ledger.h",
    "xla_stream.cc",
]

# Their names are not the vendors', so that nothing else in a process finds them.
cc_binary(
    name = "libcudnn_double.so",
    srcs = _SHARED_SOURCES + [
        "cuda_driver_double.cc",
        "cudnn_double.cc",
    ],
    linkshared = True,
    deps = [
        ":host_rnn",
        CUDA_HEADERS,
        XLA_FFI,
    ],
)

cc_binary(
    name = "libmiopen_double.so",
    srcs = _SHARED_SOURCES + ["miopen_double.cc"],
    linkshared = True,
    deps = [
        ":host_rnn",
        ROCM_HEADERS,
        XLA_FFI,
    ],
)
