"""What is inside the model while it reads a text, with nothing edited?"""
