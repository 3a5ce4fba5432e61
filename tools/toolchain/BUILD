exports_files(["environments.py"])
