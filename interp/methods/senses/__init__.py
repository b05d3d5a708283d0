"""How does the model represent the senses of a word?"""
