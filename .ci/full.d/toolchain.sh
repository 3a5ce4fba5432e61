# Set-up from nothing: interrupted, twice at once, and not as root.
step tests/slow/run toolchain_check
