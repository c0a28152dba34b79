"""A network bound to an environment, with its action mask, value function and carry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.core.distributions import Joint
from reinforce_jax.core.spaces import find_mask_path
from reinforce_jax.environments.bound_environment import BoundEnvironment
from reinforce_jax.networks.adapters import Network
from reinforce_jax.networks.normalization import ObservationNormalizer, ObservationStats
from reinforce_jax.networks.outputs import (
    check_sample,
    convert_policy_output,
    convert_value_output,
    resolve_action_mask,
)
from reinforce_jax.utils.jaxpr_analysis import find_forwarded_inputs
from reinforce_jax.utils.prng import make_abstract_key
from reinforce_jax.utils.shapes import find_shape_differences
from reinforce_jax.utils.tree_paths import get_entry


class PolicyVariables(NamedTuple):
    """Everything that a policy's output depends on, besides the episode."""

    params: Any
    value_params: Any = None
    observation_stats: Any = None  # `ObservationStats`


class Carry(NamedTuple):
    """The leaves of a network's carry. Those that no step changes are `static`, and are stored once per group."""

    static: list[jax.Array]
    recurrent_state: list[jax.Array]


class PolicyInputs(NamedTuple):
    """The last fields of a `RewardStep` or `LossStep`."""

    network_input: Any
    action_mask: Any  # booleans in the action space's structure, or None


class PolicyOutput(NamedTuple):
    recurrent_state: list[jax.Array]
    distribution: Joint
    value: jax.Array | None
    inputs: PolicyInputs


class Policy:
    """Pure functions of one observation. The constructor traces and validates the network, and runs nothing.

    Attributes:
        shapes, carry, sample: the shapes and dtypes of the `PolicyVariables`, the `Carry` and one sampled action.
    """

    def __init__(
        self,
        environment: BoundEnvironment,
        network: Network,
        *,
        value_head: bool = False,
        value_network: Network | None = None,
        normalize_observations: bool = False,
        scale_bytes: bool = False,
        action_mask: str | None = "action_mask",
    ) -> None:
        if value_network is not None and value_network.initial_carry is not None:
            raise ValueError("A separate value network cannot be recurrent. Use value_head() on a recurrent policy.")
        self.environment, self._network, self._value_network = environment, network, value_network
        self._value_head, self._mask_name = value_head, find_mask_path(environment.observation, action_mask)
        self.has_value = value_head or value_network is not None
        self.is_recurrent = network.initial_carry is not None
        self.normalizer = ObservationNormalizer(environment, self._mask_name, normalize_observations, scale_bytes)
        self._jitted_init = jax.jit(self._init_networks)
        self._network_shapes = jax.eval_shape(self._jitted_init, make_abstract_key())
        self._is_trainable = self._find_trainable_leaves(self._network_shapes)
        self.shapes = jax.eval_shape(self.to_master_weights, self._network_shapes)
        self._carry_structure, self._is_static = self._analyze_carry()
        self.carry = jax.eval_shape(self.init_carry, self.shapes, environment.observation)
        arguments = (self.shapes, self.carry, environment.observation)
        self.sample = jax.eval_shape(self._sample_and_validate, *arguments)
        try:
            jax.eval_shape(lambda *args: self.apply_policy(*args).distribution.entropy(), *arguments)
            self.has_entropy = True
        except NotImplementedError:
            self.has_entropy = False

    def init(self, key: jax.Array) -> PolicyVariables:
        return self.to_master_weights(self._jitted_init(key))

    def to_master_weights(self, weights: PolicyVariables) -> PolicyVariables:
        """Cast half-precision parameters to float32, in which small updates are not rounded away."""
        trainable = jax.tree.map(lambda x: x.astype(jnp.float32) if _is_half(x) else x, self.get_trainable(weights))
        return self.replace_trainable(weights, trainable)

    def get_trainable(self, weights: PolicyVariables) -> PolicyVariables:
        """The input of the gradient and the optimiser: the networks' parameters, with None for each constant."""
        leaves, structure = jax.tree.flatten(PolicyVariables(weights.params, weights.value_params))
        pairs = zip(leaves, self._is_trainable, strict=True)
        return jax.tree.unflatten(structure, [leaf if is_trainable else None for leaf, is_trainable in pairs])

    def replace_trainable(self, weights: PolicyVariables, trainable: PolicyVariables) -> PolicyVariables:
        """The parameters of `trainable`, with the constants and observation statistics of `weights`."""
        leaves, structure = jax.tree.flatten(PolicyVariables(weights.params, weights.value_params))
        replacements = iter(jax.tree.leaves((trainable.params, trainable.value_params)))
        pairs = zip(leaves, self._is_trainable, strict=True)
        leaves = [next(replacements) if is_trainable else leaf for leaf, is_trainable in pairs]
        return jax.tree.unflatten(structure, leaves)._replace(observation_stats=weights.observation_stats)

    def init_carry(self, weights: PolicyVariables, observation: Any) -> Carry:
        """The carry before the first step of an episode that starts with `observation`."""
        return self._split_carry(self._init_network_carry(weights, observation))

    def apply_policy(self, weights: PolicyVariables, carry: Carry, observation: Any) -> PolicyOutput:
        static, recurrent = iter(carry.static), iter(carry.recurrent_state)
        leaves = [next(static if is_static else recurrent) for is_static in self._is_static]
        network_carry, output = self._apply_network(self._carry_structure.unflatten(leaves), weights, observation)
        value = None
        if self._value_head:
            if not isinstance(output, tuple) or len(output) != 2:
                raise ValueError(
                    "value_head() needs a network that returns (policy, value). Add the value, or use value()."
                )
            output, value = output
        elif self._value_network is not None:
            params = _restore_precision(weights.value_params, self._network_shapes.value_params)
            value = self._value_network.apply(params, self.normalizer.normalize(weights.observation_stats, observation))
        components = convert_policy_output(
            output, self.environment.action_space, self._get_mask_entry(observation), "action"
        )
        inputs = self.prepare_inputs(weights.observation_stats, observation)
        recurrent_state = self._split_carry(network_carry).recurrent_state
        return PolicyOutput(
            recurrent_state,
            Joint.from_output(components),
            None if value is None else convert_value_output(value),
            inputs,
        )

    def prepare_inputs(self, stats: ObservationStats, observation: Any) -> PolicyInputs:
        network_input = self.normalizer.normalize(stats, observation)
        mask = resolve_action_mask(self._get_mask_entry(observation), self.environment.action_space)
        return PolicyInputs(network_input, mask if jax.tree.leaves(mask) else None)

    def _init_networks(self, key: jax.Array) -> PolicyVariables:
        policy_key, value_key = jax.random.split(key)
        stats = self.normalizer.make_empty_stats()
        inputs = self.normalizer.normalize(stats, self.environment.make_zero_observation())
        value_params = self._value_network and self._value_network.init(value_key, inputs)
        return PolicyVariables(self._network.init(policy_key, inputs), value_params, stats)

    def _find_trainable_leaves(self, shapes: PolicyVariables) -> list[bool]:
        flags = [self._network.is_parameter(shapes.params)]
        if self._value_network is not None:
            flags.append(self._value_network.is_parameter(shapes.value_params))
        pairs = zip(jax.tree.leaves(flags), jax.tree.leaves((shapes.params, shapes.value_params)), strict=True)
        return [is_parameter and jnp.issubdtype(leaf.dtype, jnp.inexact) for is_parameter, leaf in pairs]

    def _init_network_carry(self, weights: PolicyVariables, observation: Any) -> Any:
        if self._network.initial_carry is None:
            return ()
        params = _restore_precision(weights.params, self._network_shapes.params)
        carry = self._network.initial_carry(params, self.normalizer.normalize(weights.observation_stats, observation))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), carry)

    def _apply_network(self, carry: Any, weights: PolicyVariables, observation: Any) -> tuple[Any, Any]:
        inputs = self.normalizer.normalize(weights.observation_stats, observation)
        params = _restore_precision(weights.params, self._network_shapes.params)
        if not self.is_recurrent:
            return (), self._network.apply(params, inputs)
        result = self._network.apply(params, carry, inputs)
        requirement = "A recurrent network must return (carry, output), with the carry typed as initial_carry gave it"
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError(f"{requirement}, but it returned a {type(result).__name__} that is not such a pair.")
        for name, actual, expected in find_shape_differences(result[0], carry, "carry"):
            raise ValueError(f"{requirement}, but {name} is {actual} after a step and {expected} before it.")
        before: Any = jax.tree.structure(carry)
        if before != (after := jax.tree.structure(result[0])):
            raise ValueError(f"{requirement}, but its structure is {after} after a step and {before} before it.")
        return result

    def _analyze_carry(self) -> tuple[Any, list[bool]]:
        """Validate the networks' calls. Returns the carry's tree structure, and which leaves no step changes."""
        observation = self.environment.observation
        carry = jax.eval_shape(self._init_network_carry, self.shapes, observation)
        inputs = jax.eval_shape(self.normalizer.normalize, self.shapes.observation_stats, observation)
        self._network.check_purity(self.shapes.params, *([carry, inputs] if self.is_recurrent else [inputs]))
        if self._value_network is not None:
            self._value_network.check_purity(self.shapes.value_params, inputs)
        if not self.is_recurrent:
            return jax.tree.structure(carry), []
        is_static = find_forwarded_inputs(lambda *args: self._apply_network(*args)[0], carry, self.shapes, observation)
        return jax.tree.structure(carry), is_static

    def _split_carry(self, carry: Any) -> Carry:
        pairs = list(zip(jax.tree.leaves(carry), self._is_static, strict=True))
        return Carry([leaf for leaf, static in pairs if static], [leaf for leaf, static in pairs if not static])

    def _get_mask_entry(self, observation: Any) -> Any:
        return None if self._mask_name is None else get_entry(observation, self._mask_name)

    def _sample_and_validate(self, weights: PolicyVariables, carry: Carry, observation: Any) -> Any:
        sample = self.apply_policy(weights, carry, observation).distribution.sample(seed=jax.random.key(0))
        check_sample(sample, self.environment.action_space)
        return sample


def vmap_over_slots(function: Callable, carry: Carry, *args: Any) -> Any:
    """Map `function(carry, *args)` over a batch of episodes whose `carry.static` has one row per group."""
    slot_count = len(jax.tree.leaves(args)[0])
    group_count = len(carry.static[0]) if carry.static else slot_count
    if group_count == slot_count:
        return jax.vmap(function)(carry, *args)
    # With a separate axis for the groups, products with the static leaves become matrix multiplications.
    state, args = jax.tree.map(lambda x: x.reshape(group_count, -1, *x.shape[1:]), (carry.recurrent_state, args))
    map_group = jax.vmap(function, (Carry(None, 0), *[0] * len(args)))  # type: ignore[arg-type]
    results = jax.vmap(map_group)(Carry(carry.static, state), *args)
    return jax.tree.map(lambda x: x.reshape(slot_count, *x.shape[2:]), results)


def _is_half(leaf: Any) -> bool:
    dtype = jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _restore_precision(params: Any, shapes: Any) -> Any:
    """Cast master weights back to the half-precision dtypes in `shapes`, which the network's init gave them."""
    leaves, structure = jax.tree.flatten(params)
    pairs = zip(leaves, jax.tree.leaves(shapes), strict=True)
    return jax.tree.unflatten(structure, [x.astype(shape.dtype) if _is_half(shape) else x for x, shape in pairs])
