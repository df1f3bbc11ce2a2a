"""Runs networks on a device: sequences, the passes that extend them, and the memory plan."""
