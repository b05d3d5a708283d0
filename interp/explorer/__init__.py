"""The explorer: a Dash page for a model (`model_page`), or for a folder of saved results (`folder_page`).

The model's page (`layout`) has a form for the question, and *cards*, each of which shows one kind of view, such as a
graph or a sweep. A click writes a *request*, a dict of plain values, into a card's store in the browser. `cards` queues
the work, and polls until the card's function in `views/` has the answer. What a tab has asked for is all in its
`address`, so the server needs to keep none of it.
"""
