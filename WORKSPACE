workspace(name = "jax_ext")

# Bazel's built-in packages load these three. Stubs keep them off the network.
local_repository(
    name = "bazel_skylib",
    path = "third_party/stubs/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "third_party/stubs/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/stubs/rules_python",
)

load("//third_party:repositories.bzl", "jax_ext_repositories")

jax_ext_repositories()

register_toolchains(
    "@jax_ext_cc//:toolchain",
    "@jax_ext_python//:toolchain",
)
