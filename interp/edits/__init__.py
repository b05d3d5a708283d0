"""What to change and what to read: positions and alignment, operations, their values, and metrics."""
