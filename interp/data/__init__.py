"""Prompts with their donors, answers and named positions: a `Dataset`, from a task or from a user's table."""
