# Set-up from nothing: interrupted, twice at once, and not as root.
step tests/system/slow/run toolchain_check
