"""The segmentor, and how it is run on a device."""
