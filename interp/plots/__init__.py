"""The look, the layout and the export of figures. Nothing here imports torch."""
