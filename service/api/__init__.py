"""The HTTP routes. Nothing here imports torch."""
