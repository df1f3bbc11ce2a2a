"""Model files: reading GGUF, and converting safetensors checkpoints to it."""
