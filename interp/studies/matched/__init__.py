"""`interp compare`: architectures trained under control, and judged over seeds."""
