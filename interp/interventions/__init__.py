"""What to change and what to read: positions, alignment, edits and metrics. It makes cells for the engine."""
