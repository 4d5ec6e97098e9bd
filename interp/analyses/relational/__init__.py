"""Analyses of what only a DAT has: its relations and its symbols."""
