"""Checks and times the mixers' kernels on any GPU, with no TensorRT and no bundle."""
