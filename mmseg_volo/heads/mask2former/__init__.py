"""Mask2Former (Cheng et al., 2022), with the stock arguments and tensors, and no MMDetection."""
