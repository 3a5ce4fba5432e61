# The tests under plain pytest, against an installed wheel.
step tests/slow/run install_check.PytestCheck
