# Many more random steps for `scan`, and denser sweeps of its functions.
bazel_tests --test_env=JAX_EXT_FUZZ_TRIALS=400 --test_timeout=3000 \
  //tests/scan:scan_random_test_cpu
bazel_tests --test_env=JAX_EXT_EXHAUSTIVE=1 --test_timeout=1800 \
  //tests/codegen/...
