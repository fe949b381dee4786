"""Holds a bundle to frozen tensors."""
