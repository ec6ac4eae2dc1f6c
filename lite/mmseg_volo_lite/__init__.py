"""All of mmseg_volo that needs no PyTorch: preparing data, scoring, and running exported models."""
