"""Models that come from a library, with their own tokenizer, preprocessing and label names."""
