"""Finding models: names and cards, downloads from Hugging Face, and what is stored on this machine."""
