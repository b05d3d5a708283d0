"""Pairs, word pairs and ratings: their files, named data sets and corpus mining. Nothing here needs torch."""
