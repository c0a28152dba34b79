"""The type, range and meaning of every setting. The command-line flags and the TOML keys are derived from these."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from reinforce_jax.agents import defaults
from reinforce_jax.experiment.config.agent_factory import ACTIVATIONS, BASELINES, NETWORKS, OPTIMIZERS
from reinforce_jax.experiment.config.validation import define_setting, validate_setting, validate_sweep
from reinforce_jax.networks import MLP
from reinforce_jax.utils.validation import make_unknown_name_error

_MAX_EVAL_EPISODES = 2**24  # they all run concurrently


@dataclasses.dataclass(frozen=True)
class Settings:
    env: str = define_setting("", "a gymnax id, SUITE/ID, or module:factory")
    algorithm: str = define_setting("default", "the name of the preset that this config is based on")
    env_params: dict = define_setting({}, "fields of env_params to replace")
    env_kwargs: dict = define_setting({}, "arguments of the environment's constructor or factory")
    max_steps: int = define_setting(0, "time limit of an episode; 0 for the environment's limit", high=2**30)
    action_repeat: int = define_setting(1, "steps that each action is repeated for", 1, 2**20)
    action_mask: str = define_setting("action_mask", "observation entry that masks the actions; empty for none")

    seed: int = define_setting(0, "the first seed", high=2**31)
    num_seeds: int = define_setting(1, "seeds to run, counting up from the first", 1)
    sweep: dict = define_setting({}, "settings to run a grid over, each with a list of values")
    sweep_presets: dict = define_setting({}, "the preset of each swept env or algorithm; set automatically")
    num_updates: int = define_setting(None, "number of updates; by default 1000, or unlimited with total_steps", 1)
    total_steps: int | None = define_setting(
        None, "stop each run after this many environment steps, instead of after num_updates", 1, 2**62
    )
    target_return: float | None = define_setting(
        None, "stop each run once an evaluation reaches this return", -math.inf
    )
    init_from: str = define_setting("", "a run directory whose policy and observation statistics this run starts from")
    episodes_per_update: int = define_setting(defaults.EPISODES_PER_UPDATE, "episodes in each batch", 1, 2**30)
    split_episodes: bool = define_setting(False, "with fewer runs than devices, split each batch over the devices")
    implementation: str | None = define_setting(
        None, "the rollout backend; by default Triton where a GPU supports it, otherwise XLA", choices=("xla", "triton")
    )

    per_step: bool = define_setting(False, "update after every step of one episode, by plain SGD")
    loss: str = define_setting("", "module:function that returns one step's loss; by default REINFORCE's")
    reward: str = define_setting(
        "", "module:function that returns the reward to learn from; by default the environment's"
    )
    multistart: bool = define_setting(False, "force a different initial action in each episode of a group")
    gamma: float = define_setting(defaults.GAMMA, "discount factor", high=1, traceable=True)
    discount_gradient: bool = define_setting(False, "weight step t by gamma^t")
    baseline: str = define_setting("leave_one_out", "what is subtracted from the returns", choices=BASELINES)
    group_size: int = define_setting(0, "episodes that share an initial state and are compared; 0 for no groups")
    whole_episode: bool = define_setting(False, "leave_one_out compares total returns, not rewards-to-go")
    scale_advantages: bool = define_setting(
        defaults.SCALE_ADVANTAGES, "divide advantages by their standard deviation (biased)"
    )
    bootstrap: bool = define_setting(False, "bootstrap a truncated episode's return from V")
    value_coef: float = define_setting(1.0, "weight of the value loss under value_head", traceable=True)
    entropy_coef: float = define_setting(defaults.ENTROPY_COEF, "initial weight of the entropy bonus", traceable=True)
    final_entropy_fraction: float = define_setting(
        defaults.FINAL_ENTROPY_FRACTION, "fraction of entropy_coef at the end of the schedule", traceable=True
    )

    optimizer: str = define_setting("adam", "the optimiser", choices=OPTIMIZERS)
    learning_rate: float = define_setting(defaults.LEARNING_RATE, "initial learning rate", traceable=True)
    value_learning_rate: float = define_setting(
        defaults.LEARNING_RATE, "learning rate of a separate value network", traceable=True
    )
    final_rate_fraction: float = define_setting(
        defaults.FINAL_RATE_FRACTION, "fraction of the learning rates at the end of the schedule", traceable=True
    )
    schedule_updates: int = define_setting(
        defaults.SCHEDULE_UPDATES, "length of the linear schedules, independent of num_updates", 1
    )
    adam_b1: float = define_setting(defaults.ADAM_B1, "decay of Adam's momentum", high=0.9999, traceable=True)
    adam_b2: float = define_setting(defaults.ADAM_B2, "decay of Adam's second moment", high=0.999999, traceable=True)
    max_grad_norm: float = define_setting(0.0, "clip the gradient to this norm; 0 for no clipping", traceable=True)

    network: str = define_setting("auto", f"one of {', '.join(NETWORKS)}, or module:factory")
    network_kwargs: dict = define_setting({}, "additional arguments of the network or its factory")
    value_network_kwargs: dict = define_setting({}, "additional arguments of a separate value network")
    hidden: tuple = define_setting(MLP.hidden, "widths of the hidden layers")
    activation: str = define_setting("tanh", "activation of the hidden layers", choices=ACTIVATIONS)
    normalize_observations: bool = define_setting(True, "standardise observations by running statistics")
    squash: bool | None = define_setting(
        MLP.squash, "map continuous actions smoothly into their box; by default, if it has a bound"
    )
    log_std: float = define_setting(
        MLP.log_std,
        "initial log standard deviation of continuous actions, in half-widths of the box",
        -20,
        20,
        traceable=True,
    )

    track: dict = define_setting(
        {}, "entries of the environment's info to report for each episode, each as sum or last"
    )
    eval_every: int | None = define_setting(None, "updates between evaluations; by default there is one, at the end", 1)
    eval_episodes: int = define_setting(100, "episodes for each run in an evaluation", 1, _MAX_EVAL_EPISODES)
    eval_greedy: bool = define_setting(False, "evaluate the most likely action instead of a sampled one")
    log_every: int = define_setting(1, "updates between rows of metrics.jsonl", 1)
    checkpoint_seconds: float = define_setting(10.0, "time between checkpoints")
    checkpoint_every: int = define_setting(0, "also save at multiples of this update count; 0 to save by time only")
    tensorboard: bool = define_setting(False, "also log to TensorBoard")


SETTINGS = {field.name: field for field in dataclasses.fields(Settings)}
DEFAULTS = dataclasses.asdict(Settings())


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each of `settings` independently of the others, and convert it to the type of its field."""
    for name in settings:
        if name not in SETTINGS:
            raise make_unknown_name_error("setting", name, SETTINGS, "See `reinforce-jax train --help`")
    validated = {name: validate_setting(SETTINGS[name], value) for name, value in settings.items()}
    if "sweep" in validated:
        validated["sweep"] = validate_sweep(validated["sweep"], SETTINGS)
    return validated
