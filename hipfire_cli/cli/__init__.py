"""The command line: the commands, their flags and their output."""
