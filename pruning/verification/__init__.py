"""Choosing how far to prune, on data that the search never saw."""
