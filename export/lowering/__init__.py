"""Rewrites the traced operators of `ops` for each target."""
