"""The model that users hold: cached runs, replay, read-outs and decoding."""
