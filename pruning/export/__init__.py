"""The files that a job delivers. Each `Format` writes one kind, and opens it again as a user would."""
