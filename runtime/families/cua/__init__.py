"""Cua-S1: picks one of up to 26 options for a screen, which is given as text or as a screenshot."""
