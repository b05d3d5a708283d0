"""Explaining one prediction by a graph of what made it."""
