"""Runs the reference model, and freezes what it computes."""
