"""A policy as a file that runs with JAX alone."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp

from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.state import State
from reinforce_jax.networks.policy import Carry
from reinforce_jax.utils.prng import wrap_threefry_key
from reinforce_jax.utils.tree_paths import format_path


def export_policy(agent: Agent, state: State, *, greedy: bool = False) -> jax.export.Exported:
    """Export a policy with its observation statistics, for any batch size B, on CPU, GPU and TPU.

    The result is called as `call(observations, key)`, with a raw key as from `jax.random.PRNGKey`. A recurrent policy
    also takes `carry` and `first`, and returns `(actions, carry)`. `carry` is a list of arrays `[B, ...]`, and is
    ignored in the rows where `first` is true. An observation that contains anything but arrays, dicts, lists and
    tuples is passed as a dict by dotted path.

    Args:
        agent: the agent that `state` belongs to.
        state: the state of one run.
        greedy: return the most likely action, and take no key.

    Returns:
        A `jax.export.Exported`, whose `fun_name` records the versions of JAX and this library.
    """
    policy = agent.estimator.policy
    example, structure = policy.environment.observation, jax.tree.structure(policy.environment.observation)
    names = [format_path(path) for path, _ in jax.tree.leaves_with_path(example)]
    has_builtin_containers = _has_builtin_containers(example)

    def act_one(key: jax.Array, observation: Any, carry: Any = None, first: Any = None) -> Any:
        observation = (
            observation
            if has_builtin_containers
            else jax.tree.unflatten(structure, [observation[name] for name in names])
        )
        if carry is None:
            return agent.act(state, observation, key, greedy)
        initial = agent.initial_carry(state, observation)
        carry = [jnp.where(first, new, old) for new, old in zip(jax.tree.leaves(initial), carry, strict=True)]
        action, carry = agent.act(
            state, observation, key, greedy, carry=Carry(carry[: len(initial.static)], carry[len(initial.static) :])
        )
        return action, jax.tree.leaves(carry)

    def sample_actions(observations: Any, key: jax.Array, *recurrent_inputs: Any) -> Any:
        keys = jax.random.split(wrap_threefry_key(key), jax.tree.leaves(observations)[0].shape[0])
        return jax.vmap(act_one)(keys, observations, *recurrent_inputs)

    def get_greedy_actions(observations: Any, *recurrent_inputs: Any) -> Any:
        return sample_actions(observations, jnp.zeros(2, jnp.uint32), *recurrent_inputs)

    (batch_size,) = jax.export.symbolic_shape("B")
    inputs = [example if has_builtin_containers else dict(zip(names, jax.tree.leaves(example), strict=True))]
    if policy.is_recurrent:
        inputs += [jax.tree.leaves(policy.carry), jax.ShapeDtypeStruct((), bool)]
    inputs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape), leaf.dtype), inputs)
    if not greedy:
        inputs.insert(1, jax.ShapeDtypeStruct((2,), jnp.uint32))
    function = get_greedy_actions if greedy else sample_actions
    # The name is the only free-form string in the file, and is readable even if deserialisation fails.
    function.__name__ = f"policy_from_jax_{jax.__version__}_and_reinforce_jax_{metadata.version('reinforce-jax')}"
    return jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*inputs)


def _has_builtin_containers(tree: Any) -> bool:
    """Whether a process that lacks the environment's classes can build this pytree."""
    if type(tree) in (dict, tuple, list):
        return all(map(_has_builtin_containers, tree.values() if isinstance(tree, Mapping) else tree))
    return isinstance(tree, jax.ShapeDtypeStruct)
