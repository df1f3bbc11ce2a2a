"""Device memory, kernel loading and plan replay."""
