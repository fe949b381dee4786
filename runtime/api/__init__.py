"""The System One API that every family shares: its types, one reader, one writer, redact and screen."""
