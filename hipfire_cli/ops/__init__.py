"""The fused operations, as typed calls that append to a plan."""
