"""What does the model write, with and without steering?"""
