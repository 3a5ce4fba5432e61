load(":benchmark.bzl", "benchmark")

package(default_visibility = [":__subpackages__"])

py_library(
    name = "timing",
    srcs = ["timing.py"],
)

# <name>.py, with the files <name>_*.py beside it.
[benchmark(name = file.removesuffix(".py")) for file in glob(
    ["*.py"],
    exclude = [
        "*_*.py",
        "timing.py",
    ],
)]
