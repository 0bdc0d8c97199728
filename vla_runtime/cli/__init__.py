"""The `vla` command: a thin layer on the Python API."""
