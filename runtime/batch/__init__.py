"""Answers a file of requests, or a table of texts, row by row."""
