"""Runs many variants of a model over many prompts.

Start at `sweep.sweep`, which takes these steps:

1. `variants` checks the edits.
2. The effects are measured exactly, or `attribution` estimates them, or `screen` does some of each.
3. `experiment` splits that work into shards, and `scoring` scores each shard on an `Engine`, which is in `core`.
4. The engine applies the edits (`changes`). It reruns only what they can affect (`restart`), or whole sequences where
   that is not possible (`whole`).
"""
