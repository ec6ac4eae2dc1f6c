"""What the backbones and the heads share."""
