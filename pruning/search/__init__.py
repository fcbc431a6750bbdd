"""Choosing a recipe. The search knows decisions and costs, and nothing of layers."""
