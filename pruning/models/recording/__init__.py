"""Watching which weights a forward pass uses, and on which inputs."""
