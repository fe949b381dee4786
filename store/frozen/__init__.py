"""The formats of frozen tensors, and their gates. It needs no torch."""
