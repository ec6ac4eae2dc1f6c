"""Data sets and pipeline steps."""
