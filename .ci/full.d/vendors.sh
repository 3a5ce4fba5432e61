# The test doubles beside the real cuDNN and MIOpen, on calls that need no GPU.
step tests/system/slow/run vendors_check
