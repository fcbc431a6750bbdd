"""Faster models: whole jobs beside the fixed rules, the search beside other optimisers, and its fitness."""
