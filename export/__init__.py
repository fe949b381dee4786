"""Checkpoints to bundles: reading, tracing, lowering and freezing."""
