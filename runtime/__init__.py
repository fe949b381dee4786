"""Answers requests from a bundle, without torch."""
