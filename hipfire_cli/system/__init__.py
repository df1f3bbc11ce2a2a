"""What differs between operating systems: files, the machine, child processes and the console."""
