# The GPU report on a bare environment, with failures planted in its tests.
step tests/system/slow/run install_check.ReportCheck
