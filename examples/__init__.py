"""Programs that use s1rt."""
