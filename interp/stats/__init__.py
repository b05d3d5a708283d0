"""Intervals, tests and folds. Nothing here imports torch or plotly."""
