"""The stages of a policy-gradient estimate: collect a batch, compute its advantages, and sum the gradient."""
