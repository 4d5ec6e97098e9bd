"""Harvests: the activations of a whole corpus, on disk."""
