load("//tools:defs.bzl", "jax_ext_test")

py_library(
    name = "util",
    testonly = True,
    srcs = [
        "__init__.py",
        "random_control.py",
        "random_memory.py",
        "random_steps.py",
        "random_sums.py",
        "util.py",
    ],
    deps = [
        "//jax_ext:scan",
        "//tests/codegen:support",
        "//tests/helpers:test_util",
    ],
)

_EVERYWHERE = [
    "cpu",
    "cuda",
    "gpu_on_host",
]

# Those without a GPU are about the front end or the CPU. The meshes are of CPUs.
_PLATFORMS = {
    "fuse_all_loops_test.py": ["cpu"],
    "fuse_loops_test.py": ["cpu"],
    "scan_api_test.py": ["cpu"],
    "scan_jobs_test.py": ["cpu"],
    "scan_narrow_weights_test.py": [
        "cpu",
        "no_native",
    ],
    "scan_products_test.py": _EVERYWHERE + ["no_native"],
    "while_loop_test.py": _EVERYWHERE + ["no_native"],
    "scan_neighbours_test.py": ["cpu"],
    "scan_teams_test.py": [
        "cuda",
        "gpu_on_host",
    ],
    "scan_time_chunks_test.py": ["cpu"],
    "scan_libraries_test.py": ["cpu"],
    "scan_optimisations_test.py": ["cpu"],
    "scan_process_test.py": ["cpu"],
    "scan_sharding_test.py": [
        "cpu",
        "gpu_on_host",
    ],
}

[jax_ext_test(
    name = file.removesuffix(".py"),
    platforms = _PLATFORMS.get(file, _EVERYWHERE),
    deps = [
        ":util",
        "//jax_ext",
        "//tests/helpers:fresh_python",
        "//tools/benchmarks:jobs_library",
        "//tools/benchmarks:libraries_cases",
        "//tools/benchmarks:scan_cases",
    ],
) for file in glob(["*_test.py"])]
