"""Which directions of an activation hold a label or carry a difference?"""
