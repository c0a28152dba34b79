"""Collectors that run complete episodes, and the buffer that stores their steps."""
