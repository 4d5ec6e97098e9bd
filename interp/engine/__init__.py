"""Runs many variants of a model over many prompts.

Start at `sweep.run_variants`. It checks the edits (`variants`), splits the work into shards (`experiment`), and scores
each shard (`metrics`) on an `Engine` (`core`). The engine applies the edits (`changes`) while it reruns only what they
can affect (`restart`), or whole sequences where that is not possible (`whole`).
"""
