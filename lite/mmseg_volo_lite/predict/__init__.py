"""From an image to its mask, with any backend."""
