"""Agents: their state, the learner and its update rules, the trainer, actor and evaluator, and sharded runs."""
