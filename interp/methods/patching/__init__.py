"""Where inside the model is a difference carried?"""
