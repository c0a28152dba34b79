"""The action for one observation that the caller supplies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax import compiler
from reinforce_jax.agents.state import validate_variables
from reinforce_jax.core.spaces import convert_action
from reinforce_jax.networks.policy import Carry, Policy, PolicyVariables
from reinforce_jax.rollouts.spec import is_undefined
from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.shapes import find_shape_differences
from reinforce_jax.utils.tree_paths import get_leaves_by_name


class Actor:
    def __init__(self, policy: Policy) -> None:
        self.policy, self._template = policy, policy.environment.observation
        self._is_array = isinstance(self._template, jax.ShapeDtypeStruct)
        leaves = get_leaves_by_name(self._template)
        self._named_dtypes = [(f"observation.{name}".rstrip("."), leaf.dtype) for name, leaf in leaves.items()]
        self._jitted_init_carry = jax.jit(self._init_carry)
        self._jitted_act = {
            greedy: jax.jit(compiler.optimize_function(functools.partial(self._act, greedy=greedy)))
            for greedy in (False, True)
        }

    def init_carry(self, weights: PolicyVariables, observation: Any) -> Carry:
        return self._jitted_init_carry(weights, self._convert_host_values(observation))

    def act(self, weights: PolicyVariables, observation: Any, key: jax.Array, carry: Carry | None, greedy: bool) -> Any:
        if carry is None and self.policy.is_recurrent:
            raise ValueError(
                "This policy is recurrent. Start each episode with carry = agent.initial_carry(state, observation), "
                "then call action, carry = agent.act(state, observation, key, carry=carry)."
            )
        observation = self._convert_host_values(observation)
        result, is_nan = self._jitted_act[greedy](weights, observation, key, carry)
        if not isinstance(is_nan, jax.core.Tracer) and np.asarray(is_nan):
            is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(observation))
            cause = "its weights or its carry are not finite" if is_finite else "the observation is not finite"
            raise ValueError(f"The policy returned NaN, most likely because {cause}. Pass finite numbers.")
        return result

    def _convert_host_values(self, observation: Any) -> Any:
        """Cast to the environment's dtypes with a range check. `jit` would narrow them silently."""
        leaves, structure = jax.tree.flatten(observation)
        dtypes = self._named_dtypes * len(leaves) if self._is_array else self._named_dtypes  # a list is one array
        if all(isinstance(leaf, jax.Array) for leaf in leaves) or len(leaves) != len(dtypes):
            return observation  # `_validate_observation` reports a mismatch
        pairs = zip(leaves, dtypes, strict=True)
        leaves = [x if isinstance(x, jax.Array) else convert_value(name, x, dtype) for x, (name, dtype) in pairs]
        return jax.tree.unflatten(structure, leaves)

    def _init_carry(self, weights: PolicyVariables, observation: Any) -> Carry:
        weights = validate_variables(weights, self.policy.shapes)
        return self.policy.init_carry(weights, self._validate_observation(observation))

    def _act(
        self, weights: PolicyVariables, observation: Any, key: jax.Array, carry: Carry | None, greedy: bool
    ) -> tuple[Any, jax.Array]:
        weights, observation = validate_variables(weights, self.policy.shapes), self._validate_observation(observation)
        state, distribution, *_ = self.policy.apply_policy(weights, carry or Carry([], []), observation)
        sample = distribution.mode() if greedy else distribution.sample(seed=key)
        action = convert_action(distribution.to_action(sample), self.policy.environment.action_space)
        return action if carry is None else (action, Carry(carry.static, state)), is_undefined(distribution, sample)

    def _validate_observation(self, observation: Any) -> Any:
        if self._is_array:
            observation = jnp.asarray(observation)
        differences = find_shape_differences(observation, self._template, "observation", compare_dtypes=False)
        for name, actual, expected in differences:
            raise ValueError(
                f"The shape of {name} is {actual}, but the environment's is {expected}. "
                "Pass one observation, and use jax.vmap for a batch."
            )
        return jax.tree.map(lambda leaf, template: jnp.asarray(leaf, template.dtype), observation, self._template)
