"""The ways to guess a model's next tokens cheaply, a file each."""
