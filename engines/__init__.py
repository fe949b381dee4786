"""Builds TensorRT engines from a bundle's graphs, and verifies both against frozen tensors."""
