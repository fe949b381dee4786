"""Runs programs on a device. Each backend keeps the contract in `contract.py`."""
