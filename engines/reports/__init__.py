"""Writes what a verification found, for people and for CI. `evaluation/` does so for the other commands."""
