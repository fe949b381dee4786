"""Reads, hashes and writes files."""
