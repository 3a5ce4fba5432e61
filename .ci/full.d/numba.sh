# The wheel beside Numba, which pins llvmlite and shares its LLVM.
step tests/slow/run install_check.NumbaCheck
