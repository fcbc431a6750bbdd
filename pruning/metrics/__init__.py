"""Metrics, and how much of one a candidate loses."""
