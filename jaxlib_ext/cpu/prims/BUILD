cc_library(
    name = "handlers",
    visibility = ["//jaxlib_ext/cpu:__pkg__"],
)
