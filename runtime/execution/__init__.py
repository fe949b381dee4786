"""Packs the trees of waiting requests into passes, and runs those on a backend."""
