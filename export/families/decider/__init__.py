"""Decider: a Qwen3.5 text model that answers with the label of an option."""
