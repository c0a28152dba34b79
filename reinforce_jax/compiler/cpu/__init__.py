"""Rewrites that make the code that XLA generates for a CPU faster."""
