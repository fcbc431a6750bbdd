"""Removing whole channels, neurons and heads: what is coupled, what to remove, and what that saves."""
