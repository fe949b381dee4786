"""Encoders with a classification head, as transformers saves them."""
