"""The rollout, the returns and the gradient as one GPU kernel each, generated from the functions that XLA gets."""
