load("//tools:defs.bzl", "jax_ext_test")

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
        "//tests:test_util",
    ],
)

jax_ext_test(
    name = "contract_test",
    deps = [":contract"],
)
