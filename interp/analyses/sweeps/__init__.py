"""`interp.sweep`, with its tables and its figures."""
