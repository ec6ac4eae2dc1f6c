"""The formats of annotation tools and maps: one file each, which reads and perhaps writes it."""
