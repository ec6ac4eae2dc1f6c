"""Triton's forms. Import them only where they run: Triton may not be installed."""
