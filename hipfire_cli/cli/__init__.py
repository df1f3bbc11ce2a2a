"""The commands, a file each, and their rendering."""
