# The tests under plain pytest, against an installed wheel.
step tests/system/slow/run install_check.PytestCheck
