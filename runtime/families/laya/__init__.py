"""Laya: an encoder that reads the question, its options and the state as one sequence."""
