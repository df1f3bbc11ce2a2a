"""Penalties and the candidate distribution."""
