"""The settings of an experiment, the presets, and the agent that they describe."""
