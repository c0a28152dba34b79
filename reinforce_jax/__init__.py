"""REINFORCE, the whole-episode Monte Carlo policy gradient, as pure JAX functions."""

from reinforce_jax import networks, routing
from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.diagnostics import gradient_diagnostics
from reinforce_jax.agents.episodes import rollout
from reinforce_jax.agents.per_step import per_step_reinforce
from reinforce_jax.agents.reinforce import reinforce
from reinforce_jax.agents.sharded_map import select_run, spread
from reinforce_jax.agents.state import Metrics, State
from reinforce_jax.core import baselines, spaces
from reinforce_jax.core.distributions import Categorical, Gaussian, SquashedGaussian
from reinforce_jax.core.hooks import symlog_reward
from reinforce_jax.core.losses import policy_gradient_loss
from reinforce_jax.core.returns import discounted_returns
from reinforce_jax.environments.suites.gymnasium import from_gymnasium
from reinforce_jax.environments.suites.jumanji import from_jumanji
from reinforce_jax.estimation.microbatches import sum_over_steps
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.imports import make
from reinforce_jax.experiment.config.presets import preset
from reinforce_jax.experiment.experiment import load_run
from reinforce_jax.experiment.reports.export import export_policy
from reinforce_jax.experiment.runtime import configure
from reinforce_jax.experiment.storage.checkpoints import restore, save
from reinforce_jax.experiment.training import resume, train
from reinforce_jax.routing import solve

__all__ = [
    "Agent",
    "Categorical",
    "Config",
    "Gaussian",
    "Metrics",
    "SquashedGaussian",
    "State",
    "baselines",
    "configure",
    "discounted_returns",
    "export_policy",
    "from_gymnasium",
    "from_jumanji",
    "gradient_diagnostics",
    "load_run",
    "make",
    "networks",
    "per_step_reinforce",
    "policy_gradient_loss",
    "preset",
    "reinforce",
    "restore",
    "resume",
    "rollout",
    "routing",
    "save",
    "select_run",
    "solve",
    "spaces",
    "spread",
    "sum_over_steps",
    "symlog_reward",
    "train",
]
