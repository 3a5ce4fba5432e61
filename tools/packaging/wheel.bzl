"""Packs py_library targets and their extension modules into a wheel."""

load("//tools:hooks.bzl", "PYTHON_VERSION")

def _wheel(ctx):
    abi = "cp" + PYTHON_VERSION.replace(".", "")
    wheel = ctx.actions.declare_file(
        "jax_ext-{0}-{1}-{1}-manylinux_2_28_x86_64.whl".format(ctx.attr.version, abi),
    )

    # The tree's root, wherever it is vendored.
    root = ctx.file._pyproject.short_path.removesuffix("pyproject.toml")
    runfiles = depset(transitive = [dep[DefaultInfo].default_runfiles.files for dep in ctx.attr.deps])
    files = [
        file
        for file in runfiles.to_list()
        if file.short_path.startswith((root + "jax_ext/", root + "jaxlib_ext/"))
    ]
    ctx.actions.run(
        executable = ctx.executable._writer,
        arguments = [wheel.path, ctx.file._pyproject.path] + [
            "{}={}".format(file.short_path.removeprefix(root), file.path)
            for file in files
        ],
        inputs = files + ctx.files._pyproject + ctx.files._documents,
        outputs = [wheel],
        mnemonic = "Wheel",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([wheel]), runfiles = ctx.runfiles([wheel]))]

wheel = rule(
    implementation = _wheel,
    attrs = {
        "deps": attr.label_list(providers = [PyInfo]),
        "version": attr.string(doc = "Must equal the one in pyproject.toml."),
        "_documents": attr.label_list(default = ["//:LICENSE", "//:README.md"], allow_files = True),
        "_pyproject": attr.label(default = "//:pyproject.toml", allow_single_file = True),
        "_writer": attr.label(default = ":wheel_writer", executable = True, cfg = "exec"),
    },
)
