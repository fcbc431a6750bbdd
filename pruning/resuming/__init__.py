"""Snapshots, from which a job that was cut off goes on."""
