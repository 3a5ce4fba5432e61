exports_files([
    "LICENSE",
    "README.md",
    "pyproject.toml",
])
