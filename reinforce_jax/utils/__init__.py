"""General-purpose helpers that are independent of reinforcement learning."""
