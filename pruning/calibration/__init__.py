"""What each weight's inputs look like, and how much its outputs matter."""
