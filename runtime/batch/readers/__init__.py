"""Reads tables in the forms in which they arrive. `table.py` chooses the reader."""
