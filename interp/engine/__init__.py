"""Runs many variants of a model over many prompts.

Start at `sweep.sweep`. It checks the edits (`variants`), and then measures them exactly, estimates them
(`attribution`), or does some of each (`screen`). The work is split into shards (`experiment`), and each is scored
(`metrics`) on an `Engine` (`core`). The engine applies the edits (`changes`) while it reruns only what they can affect
(`restart`), or whole sequences where that is not possible (`whole`).
"""
