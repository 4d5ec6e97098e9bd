"""Whole studies: their plans, verdicts and reports."""
