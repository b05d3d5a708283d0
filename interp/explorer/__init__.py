"""The explorer: a Dash page for a model (`model_page`), or for a folder of saved results (`folder_page`).

The model's page is a side bar (`form`) and a column of *cards*, each of which shows one kind of view, such as a sweep.
A click writes a *request*, a dict of plain values, into a card's store in the browser. `cards` queues the work and
polls until `views` has the answer. The server keeps no state of a tab: that is all in the tab's address.
"""
