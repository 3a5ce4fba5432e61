# The wheel beside Numba, which pins llvmlite and shares its LLVM.
step tests/system/slow/run install_check.NumbaCheck
