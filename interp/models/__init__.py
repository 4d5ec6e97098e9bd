"""Hooked models: one block, and the maps of each family's weights onto it."""
