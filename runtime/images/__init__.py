"""Prepares an image for Qwen3.5's vision tower."""
