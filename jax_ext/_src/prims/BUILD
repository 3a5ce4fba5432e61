# The calls of the native kernels.
py_library(
    name = "lowerings",
    srcs = [
        "__init__.py",
        "cpu.py",
        "window.py",
    ],
    visibility = [
        "//jax_ext:__pkg__",
        "//jax_ext/_src/codegen:__pkg__",
        "//jax_ext/_src/nn:__pkg__",
    ],
    deps = [
        "//jax_ext/_src:native",
        "//jax_ext/_src/lax_utils",
    ],
)

py_library(
    name = "prims",
    srcs = glob(
        ["*.py"],
        exclude = [
            "__init__.py",
            "cpu.py",
            "window.py",
        ],
    ),
    visibility = [
        "//jax_ext:__pkg__",
        "//jax_ext/_src/codegen:__pkg__",
        "//jax_ext/_src/nn:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [":lowerings"],
)
