"""Result tables, statistics, figures and the saved format. Nothing here imports torch."""
