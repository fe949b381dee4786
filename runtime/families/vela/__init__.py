"""Vela 2.0: choices, scores, sets and spans about a text."""
