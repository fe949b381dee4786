"""What all reports share: their files, look and escaping. It imports nothing of the verifier."""
