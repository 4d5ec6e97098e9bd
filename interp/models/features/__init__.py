"""Sparse dictionaries, spliced into a model so that their features are units like any other."""
