"""Quantisation: how many bits each weight gets. It comes after every kind of pruning, and after training."""
