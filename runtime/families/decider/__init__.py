"""Decider: its requests, prompts and responses, as the package decider-ai defines them."""
