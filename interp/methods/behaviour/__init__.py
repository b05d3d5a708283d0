"""What does the model expect, and do people agree?"""
