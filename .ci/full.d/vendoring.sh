# The tree as an external repository, and copied into a fork.
step tests/system/slow/run vendoring_check
