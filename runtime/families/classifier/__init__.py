"""Encoder classifiers: of whole texts, of their words, and NLI models, which answer any question."""
