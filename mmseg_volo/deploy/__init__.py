"""A trained model in use: the PyTorch backend of `Predictor`, and export."""
