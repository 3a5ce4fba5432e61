# Other libraries' loops through `fuse_loops`, with Dynamax's and Gymnax's, and
# `from_haiku` against Haiku.
bazel_tests --config=libraries //tests/scan:scan_libraries_test_cpu \
  //tests/rnn/convert:from_haiku_test_cpu
