"""The CPU's tuned forms."""
