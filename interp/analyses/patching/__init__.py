"""Presets of the sweep, which patch, ablate or amplify parts of a model."""
