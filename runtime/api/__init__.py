"""The System One API that families share: one request, one writer of responses, `redact` and `screen`."""
