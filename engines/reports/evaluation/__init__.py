"""The reports of `eval`, `compare` and `calibrate`. Each is a `Document`, which has every format."""
