"""Models that have an encoder: masked models such as BERT, and encoder-decoders such as T5. Start at `network.py`."""
