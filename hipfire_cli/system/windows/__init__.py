"""The calls of Windows. Each file but `api.py` has the same names as its twin in `posix/`."""
