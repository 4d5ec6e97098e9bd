"""Prompts, with named positions, answers and counterfactual pairs."""
