"""Presets, runs on disk, statistics, plots and export. All I/O is here and in the command line."""
