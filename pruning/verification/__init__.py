"""Judging finished files on data that the search never saw. Nothing here builds a model."""
