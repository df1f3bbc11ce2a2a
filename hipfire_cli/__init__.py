"""hipfire: a command-line LLM engine. The Python API is in `hipfire_cli.engine`."""

__version__ = "0.1.0"
