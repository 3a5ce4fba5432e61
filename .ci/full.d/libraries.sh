# Other libraries' loops through `fuse_loops`, with Dynamax's and Gymnax's.
bazel_tests --config=libraries //tests/scan:scan_libraries_test_cpu
