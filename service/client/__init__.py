"""The HTTP API from the outside. Nothing here imports torch or the server."""
