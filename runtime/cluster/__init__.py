"""Runs models on a Ray cluster."""
