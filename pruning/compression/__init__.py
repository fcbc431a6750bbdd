"""The kinds of compression, one sub-folder each, and what they share."""
