"""The `tensorrt` backend."""
