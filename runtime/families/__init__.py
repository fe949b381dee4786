"""Each model family's requests, prompts and responses."""
