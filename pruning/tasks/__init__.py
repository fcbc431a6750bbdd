"""What a model's outputs mean, and how they are compared and scored."""
