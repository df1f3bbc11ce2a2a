"""From a `LoadConfig` to a `Model`: find its files, plan its memory, and put it on its devices."""
