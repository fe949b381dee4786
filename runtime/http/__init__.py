"""The System One HTTP server. It needs the [serve] extra."""
