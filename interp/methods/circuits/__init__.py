"""Which connections between heads and MLPs does a task need?"""
