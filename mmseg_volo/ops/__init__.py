"""Tensor functions. Maps are channels-last, (B, H, W, C), unless a docstring says otherwise."""
