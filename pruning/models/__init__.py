"""Building a user's model, filling it with weights and choosing what to prune."""
