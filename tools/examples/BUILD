load("//tools:hooks.bzl", "py_deps")

package(default_visibility = ["//tests:__subpackages__"])

# Every <name>.py is a program, //tools/examples:<name>.
[py_binary(
    name = file.removesuffix(".py"),
    srcs = [file],
    data = glob(["denoiser/*.npz"]) if file == "stream_torch.py" else [],
    deps = ["//jax_ext"] + py_deps("jax", "numpy", "optax", "safetensors", "tqdm"),
) for file in glob(["*.py"])]
