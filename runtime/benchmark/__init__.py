"""Measures how fast a bundle answers."""
