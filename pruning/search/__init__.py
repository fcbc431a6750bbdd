"""Choosing one rate per group."""
