"""Decoders that our own block does not cover, run by their own code through TransformerLens's bridge."""
