"""Reads Laya's checkpoints."""
