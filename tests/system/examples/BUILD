load("//tools:defs.bzl", "jax_ext_test")

jax_ext_test(
    name = "short_examples_test",
    platforms = ["cpu"],
    deps = [
        "//tools/examples:fused_loss",
        "//tools/examples:recurrent_policy",
        "//tools/examples:stream_torch",
    ],
)

jax_ext_test(
    name = "kalman_fit_test",
    platforms = ["cpu"],
    deps = [
        "//jax_ext",
        "//tools/examples:kalman_fit",
    ],
)

jax_ext_test(
    name = "char_lm_test",
    platforms = ["cpu"],
    deps = ["//tools/examples:char_lm"],
)
