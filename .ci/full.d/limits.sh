# Arrays past 2^31 elements, and jobs too large for memory. Needs 14 GB.
bazel_tests //tests/system/limits:limits_check_cpu
