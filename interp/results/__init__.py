"""Result tables, sentences, figures, the report and the saved format. Nothing here imports torch."""
