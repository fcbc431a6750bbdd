"""Rounds of search and retraining."""
