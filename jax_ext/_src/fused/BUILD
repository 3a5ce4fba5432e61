package(default_visibility = [
    "//jax_ext:__subpackages__",
    "//tests:__subpackages__",
])

_FRONT_END = [
    "api.py",
    "primitive.py",
    "transforms.py",
]

# The plan of a region, and the back ends that run one.
py_library(
    name = "lowerings",
    srcs = glob(
        ["*.py"],
        exclude = _FRONT_END,
    ),
    deps = [
        "//jax_ext/_src:native",
        "//jax_ext/_src/lax_utils",
        "//jax_ext/_src/prims",
    ],
)

py_library(
    name = "fused",
    srcs = _FRONT_END,
    deps = [
        ":lowerings",
        "//jax_ext/_src:explain",
    ],
)
