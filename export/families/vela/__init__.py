"""Exports and freezes Vela 2.0 decoder checkpoints."""
