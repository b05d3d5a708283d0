"""Runs a probe over chunks of items, with progress, checkpoints and workers."""
