load("//tools:defs.bzl", "jax_ext_test")

py_library(
    name = "util",
    testonly = True,
    srcs = [
        "__init__.py",
        "random_steps.py",
        "util.py",
    ],
    deps = [
        "//jax_ext:scan",
        "//tests:test_util",
        "//tests/codegen:support",
    ],
)

[jax_ext_test(
    name = file.removesuffix(".py"),
    platforms = ["cpu"],
    deps = [
        ":util",
        "//jax_ext",
        "//tests/install:fresh_python",
        "//tools/benchmarks:libraries_cases",
    ],
) for file in glob(["*_test.py"])]
