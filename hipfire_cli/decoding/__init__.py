"""The one generation loop, and the policy that decides when speculation pays."""
