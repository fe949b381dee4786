"""Writes outputs safely, and caches the results of slow steps. It needs no torch."""
