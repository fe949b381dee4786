"""Parses and checks requests as JSON, for every family."""
