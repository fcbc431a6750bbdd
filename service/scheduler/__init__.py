"""Claiming jobs, granting devices, and running each job in a process of its own."""
