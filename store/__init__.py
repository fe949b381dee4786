"""Writes bundles safely, and holds what lies beside them: frozen tensors, records and the cache."""
