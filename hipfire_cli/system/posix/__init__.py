"""The calls of Linux and macOS. Each file has the same names as its twin in `windows/`."""
