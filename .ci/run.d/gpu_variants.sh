# The cuda and rocm wheels. They share the CPU kernels' objects with the tests.
step tools/bazel build --config=cuda //jaxlib_ext:wheel
if [[ -n ${ROCM_PATH:-} ]] ||
  python3 -B tools/toolchain/environments.py debian rocm >/dev/null; then
  step tools/bazel build --config=rocm //jaxlib_ext:wheel
else
  echo "== SKIPPED: ROCm's headers could not be fetched, so the rocm variant" \
    "was not built and the MIOpen double was not tested."
fi
