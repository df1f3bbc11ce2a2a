"""A model that stays loaded in a background process, for later `run` and `chat` calls."""
