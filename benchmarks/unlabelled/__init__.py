"""Jobs that need no labels: embedders, a reranker, a tagger and a classifier."""
