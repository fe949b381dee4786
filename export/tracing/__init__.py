"""Traces torch modules to ONNX, with a few operators left for the lowerings."""
