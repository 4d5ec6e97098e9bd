"""Continues prompts token by token, under many variants at once.

Start at `loop.decode`, which takes these steps:

1. `plan` puts the runs into batches that fit the memory budget.
2. `cached` runs a batch's prompts as a sweep does, and keeps their keys and values. From then on it runs one token a
   row, which `latest` edits. Where that would be wrong, `rerun` runs each whole text again.
3. `choice` reads each step's logits, and says which token follows.
"""
