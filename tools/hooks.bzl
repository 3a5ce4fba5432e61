"""Where jax_ext finds its dependencies. A JAX fork edits this file alone."""

load("@jax_ext_python//:version.bzl", _PYTHON_VERSION = "PYTHON_VERSION")

CUDA_HEADERS = Label("@jax_ext_cuda//:headers")
HIGHWAY = Label("@jax_ext_highway//:hwy")
PYBIND11 = Label("@jax_ext_pybind11//:pybind11")
ROCM_HEADERS = Label("@jax_ext_rocm//:headers")
XLA_FFI = Label("@jax_ext_xla//:ffi")

# JAX's plugin for the GPU variant being built, and the libraries that it loads.
GPU_PLUGIN = select({
    Label("//tools:cuda"): [Label("@jax_ext_pypi_cuda//:packages")],
    Label("//tools:rocm"): [Label("@jax_ext_pypi_rocm//:packages")],
    "//conditions:default": [],
})

# The interpreter that the extension modules are compiled for.
PYTHON_VERSION = _PYTHON_VERSION

# buildifier: disable=unused-variable
def py_deps(*packages):
    """Returns the targets that provide Python packages, such as "jax"."""
    return [Label("@jax_ext_pypi//:packages")]
