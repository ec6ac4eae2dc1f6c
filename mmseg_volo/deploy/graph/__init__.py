"""A model as an ONNX graph that reads every size from its input.

Our networks are written out operator by operator, in forms that runtimes load and run quickly.
PyTorch's exporter would fix TransNeXt's position bias to one size. It records all other networks.
"""
