"""The questions that can be asked of a model, in a folder for each family."""
