"""The `cpu` and `cuda` backends, on ONNX Runtime."""
