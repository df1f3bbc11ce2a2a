"""The generation loop and the policy that steers it."""
