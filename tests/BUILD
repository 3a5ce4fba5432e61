py_library(
    name = "package",
    testonly = True,
    srcs = ["__init__.py"],
    visibility = [":__subpackages__"],
)
