load("//tools:defs.bzl", "jax_ext_test")
load("//tools:hooks.bzl", "py_deps")

py_library(
    name = "contract",
    testonly = True,
    srcs = [
        "__init__.py",
        "cases.py",
        "contract.py",
        "oracle.py",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//jax_ext:rnn",
        "//tests/helpers:test_util",
    ],
)

jax_ext_test(
    name = "contract_test",
    platforms = [
        "cpu",
        "cuda",
        "no_native",
        "rocm",
    ],
    deps = [":contract"],
)

jax_ext_test(
    name = "generated_test",
    platforms = ["no_native"],
    deps = [":contract"],
)

jax_ext_test(
    name = "gpu_test",
    platforms = [
        "cuda",
        "gpu_on_host",
    ],
    deps = [
        ":contract",
        "//jax_ext",
        "//tests/codegen:support",
    ],
)

jax_ext_test(
    name = "streaming_test",
    deps = [
        ":contract",
        "//jax_ext:scan",
    ],
)

jax_ext_test(
    name = "activations_test",
    platforms = ["cpu"],
    deps = [
        "//jax_ext",
    ] + py_deps("equinox"),
)

jax_ext_test(
    name = "drop_in_test",
    deps = [":contract"],
)

jax_ext_test(
    name = "api_test",
    deps = [":contract"] + py_deps("optax"),
)

[jax_ext_test(
    name = name,
    platforms = ["cpu"],
    deps = [":contract"] + deps,
) for name, deps in {
    "cpu_test": [],
    "distributed_test": ["//tools/examples:data_parallel"],
    "launches_test": ["//tools/benchmarks:launches"],
    "params_test": ["//tests/helpers:fresh_python"] + py_deps("flax", "optax"),
    "sharding_test": [],
    "transform_test": [],
}.items()]
