"""Members as Ray actors, on machines that share no disk."""
