"""Each model family's checkpoint reader, heads and reference."""
