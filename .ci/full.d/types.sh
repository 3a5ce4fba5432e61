# What a user's mypy sees of an installed wheel.
step tests/system/slow/run install_check.TypesCheck
