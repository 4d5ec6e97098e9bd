"""Runs many interventions over many prompts."""
