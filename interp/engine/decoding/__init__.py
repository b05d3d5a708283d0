"""Writing text a token at a time. Start reading at `generate.py`."""
