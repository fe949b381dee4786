"""Writes what a verification found, for people and for CI."""
