# Many more random loops and regions, and denser sweeps of their functions.
bazel_tests --test_env=JAX_EXT_FUZZ_TRIALS=2000 --test_timeout=6000 \
  //tests/scan:scan_memory_test_cpu
bazel_tests --test_env=JAX_EXT_FUZZ_TRIALS=400 --test_timeout=3000 \
  //tests/scan:scan_accuracy_test_cpu \
  //tests/scan:scan_random_test_cpu \
  //tests/fused:fused_contract_test_cpu \
  //tests/fused:fused_order_test_cpu
bazel_tests --test_env=JAX_EXT_FUZZ_TRIALS=100 --test_timeout=3000 \
  //tests/scan:associative_scan_test_cpu \
  //tests/scan:scan_narrow_weights_test_cpu \
  //tests/scan:scan_neighbours_test_cpu \
  //tests/scan:scan_optimisations_test_cpu \
  //tests/scan:scan_time_chunks_test_cpu \
  //tests/scan:while_loop_random_test_cpu
bazel_tests --config=gpu_on_host \
  --test_env=JAX_EXT_FUZZ_TRIALS=150 --test_timeout=3000 \
  //tests/scan:scan_accuracy_test_gpu_on_host \
  //tests/scan:scan_memory_test_gpu_on_host \
  //tests/scan:scan_random_test_gpu_on_host \
  //tests/scan:scan_teams_test_gpu_on_host \
  //tests/scan:while_loop_random_test_gpu_on_host \
  //tests/fused:fused_contract_test_gpu_on_host \
  //tests/fused:fused_order_test_gpu_on_host \
  //tests/fused:fused_tiling_test_gpu_on_host
bazel_tests --config=whole --test_env=JAX_EXT_EXHAUSTIVE=1 --test_timeout=1800 \
  //tests/codegen/...
