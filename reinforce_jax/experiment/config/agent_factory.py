"""Builds an agent from settings. Numeric settings may be tracers, so that a sweep over them compiles once."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from reinforce_jax import networks
from reinforce_jax.agents import defaults
from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.per_step import per_step_reinforce
from reinforce_jax.agents.reinforce import reinforce
from reinforce_jax.core import baselines
from reinforce_jax.experiment.config.imports import call_factory, find_function
from reinforce_jax.experiment.config.validation import validate_widths
from reinforce_jax.utils.validation import make_unknown_name_error

ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "silu": nn.silu}
NETWORKS: dict[str, Any] = {
    "auto": networks.Default,
    "mlp": networks.MLP,
    "cnn": networks.CNN,
    "gru": networks.Recurrent,
    "attention": networks.Attention,
    "spatial_attention": networks.SpatialAttention,
}
BASELINES: dict[str, Callable[[SimpleNamespace], baselines.Baseline]] = {
    "none": lambda settings: baselines.Baseline(scale=settings.scale_advantages),
    "standardize": lambda settings: baselines.standardize(settings.group_size or None),
    "leave_one_out": lambda settings: baselines.leave_one_out(
        settings.group_size or None, whole_episode=settings.whole_episode, scale=settings.scale_advantages
    ),
    "greedy": lambda settings: baselines.greedy(settings.group_size or 1, scale=settings.scale_advantages),
    "best_of": lambda settings: baselines.best_of(settings.group_size, scale=settings.scale_advantages),
    "value": lambda settings: baselines.value(
        _make_value_network(settings),
        _make_optimizer(settings, settings.value_learning_rate),
        scale=settings.scale_advantages,
    ),
    "value_head": lambda settings: baselines.value_head(settings.value_coef, scale=settings.scale_advantages),
}
OPTIMIZERS: dict[str, Callable[[SimpleNamespace, optax.ScalarOrSchedule], optax.GradientTransformation]] = {
    "adam": lambda settings, learning_rate: optax.adam(learning_rate, settings.adam_b1, settings.adam_b2),
    # consistent_rms matches the update size to Adam's, which Muon uses for parameters that are not matrices.
    "muon": lambda settings, learning_rate: optax.contrib.muon(
        learning_rate, beta=settings.adam_b1, adam_b1=settings.adam_b1, adam_b2=settings.adam_b2, consistent_rms=0.2
    ),
    "sgd": lambda settings, learning_rate: optax.sgd(learning_rate),
}
# The per-step algorithms are the textbook's, so these settings are fixed.
_PER_STEP_SETTINGS = {
    "episodes_per_update": 1, "optimizer": "sgd", "discount_gradient": True, "scale_advantages": False,
    "bootstrap": False, "entropy_coef": 0, "final_rate_fraction": 1, "max_grad_norm": 0, "multistart": False,
}  # fmt: skip


def build_agent(values: Mapping[str, Any], env: Any, env_params: Any, devices: Sequence[Any] | None = None) -> Agent:
    settings = SimpleNamespace(**values)
    arguments = {
        "network": _make_policy_network(settings),
        "gamma": settings.gamma,
        "normalize_observations": settings.normalize_observations,
        "max_steps": settings.max_steps or None,
        "action_repeat": settings.action_repeat,
        "action_mask": settings.action_mask or None,
        "track": settings.track or None,
    }
    arguments |= {hook: find_function(values[hook]) for hook in ("loss", "reward") if values[hook]}
    if settings.per_step:
        for name, required in _PER_STEP_SETTINGS.items():
            if not _is_constant(values[name], required):
                raise ValueError(
                    f"The per-step loops need {name} = {required!r}. Keep that value, or choose a batched algorithm."
                )
        if settings.implementation == "triton":
            raise ValueError("The per-step loops have no implementation 'triton'. Omit it, or use batches.")
        if settings.baseline not in ("none", "value"):
            raise ValueError(f"The per-step loops have no baseline {settings.baseline!r}. Use none or value.")
        if settings.baseline == "value":
            arguments["value_network"] = _make_value_network(settings)
            arguments["value_step_size"] = settings.value_learning_rate
        return per_step_reinforce(env, env_params, step_size=settings.learning_rate, **arguments)
    entropy_coef = _make_schedule(settings, settings.entropy_coef, settings.final_entropy_fraction)
    baseline = BASELINES[settings.baseline](settings)
    if baseline.undiscounted:
        arguments["gamma"] = 1.0
    return reinforce(
        env,
        env_params,
        optimizer=_make_optimizer(settings, settings.learning_rate),
        baseline=baseline,
        discount_gradient=settings.discount_gradient,
        entropy_coef=0.0 if _is_constant(settings.entropy_coef, 0) else entropy_coef,
        episodes_per_update=settings.episodes_per_update,
        bootstrap=settings.bootstrap,
        devices=devices,
        multistart=settings.multistart,
        implementation=settings.implementation,
        clock="steps" if settings.total_steps else "updates",
        **arguments,
    )


def _is_constant(value: Any, constant: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and value == constant


def _make_optimizer(settings: SimpleNamespace, learning_rate: Any) -> optax.GradientTransformation:
    clip = optax.identity()
    if not _is_constant(settings.max_grad_norm, 0):
        clip = optax.clip_by_global_norm(jnp.where(settings.max_grad_norm > 0, settings.max_grad_norm, jnp.inf))
    schedule = _make_schedule(settings, learning_rate, settings.final_rate_fraction)
    if settings.total_steps:
        return optax.chain(clip, OPTIMIZERS[settings.optimizer](settings, 1.0), _scale_by_step_schedule(schedule))
    return optax.chain(clip, OPTIMIZERS[settings.optimizer](settings, schedule))


def _make_schedule(settings: SimpleNamespace, initial_value: Any, final_fraction: Any) -> optax.Schedule:
    if settings.total_steps:  # which may exceed the range of int32
        decay = defaults.make_linear_decay(initial_value, final_fraction, 1)
        return lambda steps: decay(steps / float(settings.total_steps))
    return defaults.make_linear_decay(initial_value, final_fraction, settings.schedule_updates)


def _scale_by_step_schedule(schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    """Like `optax.scale_by_schedule`, but indexed by the `env_steps` that the agent passes, not by updates."""

    def scale_updates(updates: Any, state: Any, params: Any = None, *, env_steps: Any, **_: Any) -> tuple[Any, Any]:
        return jax.tree.map(lambda leaf: leaf * jnp.asarray(schedule(env_steps), leaf.dtype), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, scale_updates)  # type: ignore[arg-type]


def _make_policy_network(settings: SimpleNamespace) -> Any:
    if ":" in settings.network:
        return call_factory(settings.network, settings.network_kwargs)
    if settings.network not in NETWORKS:
        raise make_unknown_name_error("network", settings.network, NETWORKS)
    common_kwargs = {name: getattr(settings, name) for name in ("hidden", "activation", "squash", "log_std")}
    if settings.network in ("attention", "spatial_attention"):
        return _make_builtin_network(settings.network, {}, settings.network_kwargs, unused=common_kwargs)
    return _make_builtin_network(settings.network, common_kwargs, settings.network_kwargs)


def _make_value_network(settings: SimpleNamespace) -> Any:
    name = settings.network if settings.network in ("mlp", "cnn") else "auto"
    common_kwargs = {"hidden": settings.hidden, "activation": settings.activation}
    return _make_builtin_network(name, common_kwargs, settings.value_network_kwargs, unused=("squash", "log_std"))


def _make_builtin_network(
    name: str, common_kwargs: dict[str, Any], kwargs: dict[str, Any], unused: Iterable[str] = ()
) -> Any:
    excluded = {"spaces", "outputs", "parent", "name", *unused, *["channels"] * (name == "mlp")}
    fields = [field.name for field in dataclasses.fields(NETWORKS[name]) if field.name not in excluded]
    for argument in kwargs:
        if argument not in fields:
            raise make_unknown_name_error(f"argument of the {name} network", argument, fields)
    arguments = common_kwargs | kwargs
    if "hidden" in arguments:
        arguments["hidden"] = validate_widths("hidden", arguments["hidden"])
    if isinstance(activation := arguments.get("activation"), str):
        if activation not in ACTIVATIONS:
            raise make_unknown_name_error("activation", activation, ACTIVATIONS)
        arguments["activation"] = ACTIVATIONS[activation]
    return NETWORKS[name](**arguments)
