"""Logits to answers: calibration, words, windows and span decoding, as pure functions."""
