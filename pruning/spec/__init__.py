"""What a user asks for. Nothing here imports torch."""
