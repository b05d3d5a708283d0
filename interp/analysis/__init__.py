"""Intervals, tests, folds and vector geometry. Nothing here imports torch or plotly."""
