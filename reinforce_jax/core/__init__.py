"""Pure array functions: returns, losses, distributions, baselines, spaces and moments."""
