"""The outputs of a run: logs, statistics, plots and exported policies."""
