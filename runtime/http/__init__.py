"""The System One HTTP API. Only `api` can be imported without the [serve] extra."""
