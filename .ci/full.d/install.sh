# pip, from a folder, git and the sdist, on each Python and for each variant.
step tests/system/slow/run install_check.InstallCheck
step tests/system/slow/run install_check.VariantCheck
