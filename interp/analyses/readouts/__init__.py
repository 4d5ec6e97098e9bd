"""Analyses that read activations, and edit nothing."""
