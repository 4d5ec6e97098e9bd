"""Each kind of work beside a peer, in one run. `python -m benchmarks --help` lists the options."""
