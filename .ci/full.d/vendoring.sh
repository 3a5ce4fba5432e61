# The tree as an external repository, and copied into a fork.
step tests/slow/run vendoring_check
