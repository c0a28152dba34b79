"""Episodes as animations."""
