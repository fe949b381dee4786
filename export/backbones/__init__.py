"""The networks between the tokens and the heads. `contract.py` is all that the rest of the export knows."""
