"""The whole service on real bundled data."""
