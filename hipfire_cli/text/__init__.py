"""From messages to token ids, and back to streamed text."""
