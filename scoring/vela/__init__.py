"""Vela's calibration and span decoding."""
