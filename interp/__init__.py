"""Mechanistic interpretability on minimal pairs."""
