"""Plain and parallel text: reading it, batching it, and running models over it."""
