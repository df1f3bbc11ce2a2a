"""A request, from its options to its prompt's tokens, and from its reply's tokens back to text. No device."""
