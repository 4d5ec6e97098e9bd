"""Each family is a configuration and a map of weights onto the one block.

A family's file has a `NAME` and two functions. `recognises(config)` says whether a configuration is the family's.
`read(checkpoint, source)` returns a `Blueprint`, whose `locate` turns the name of one of our parameters, such as
`blocks.3.mlp.up.weight`, into its place in the checkpoint. `source` names the model in messages.
"""
