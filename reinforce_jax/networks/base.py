"""The base class of the built-in networks: the spaces that size them, and their policy and value heads."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from reinforce_jax.core.distributions import Gaussian
from reinforce_jax.core.spaces import Box, Discrete, SpaceTree, find_mask_path, read_space
from reinforce_jax.environments.gymnax_binding import infer_observation_spaces
from reinforce_jax.networks.heads import check_bounded, make_box_distribution
from reinforce_jax.utils.tree_paths import get_leaves_by_name
from reinforce_jax.utils.typing import PyTree
from reinforce_jax.utils.validation import check_range

# Small output weights make the initial policy almost independent of the observation.
_HEAD_INITIALIZER = nn.initializers.variance_scaling(1e-4, "fan_in", "normal")


@dataclasses.dataclass(frozen=True, eq=False)
class EnvironmentSpaces:
    observation: Mapping[str, Discrete | Box]  # by the dotted path of each leaf, in leaf order
    action: SpaceTree
    mask_path: str | None  # the dotted path of the action mask in the observation


class BuiltInNetwork(nn.Module):
    """A network whose input and output sizes follow from an environment. An agent sets `spaces` and `outputs`.

    The policy output has the structure of the action space. It holds logits `[*shape, n]` for each `Discrete`,
    and a Gaussian over the flattened elements of each `Box`. The value output is a scalar.

    Attributes:
        spaces: the environment's spaces. Outside an agent, `for_env` sets them.
        outputs: "policy", "value", or "both" for the pair `(policy, value)`.
        squash: map Gaussian samples smoothly into their `Box`, instead of clipping them. None squashes every element
            that has a finite bound. True does the same, but raises an error if there is no such element.
        log_std: the Gaussian's initial log standard deviation, in half-widths of its `Box`.
    """

    _: dataclasses.KW_ONLY
    spaces: EnvironmentSpaces | None = None
    outputs: str = "policy"
    squash: bool | None = None
    log_std: float = -0.5

    def for_spaces(self, observation: PyTree, spaces: Iterable, action_space: SpaceTree, mask: str | None) -> Self:
        """A copy of this network for observations shaped like `observation`, with one of `spaces` for each leaf."""
        spaces_by_path = dict(zip(get_leaves_by_name(observation), spaces, strict=True))
        return self.clone(spaces=EnvironmentSpaces(spaces_by_path, action_space, find_mask_path(observation, mask)))

    def for_env(self, env: Any, env_params: PyTree) -> Self:
        """Size this network for an environment, for use outside an agent.

        Args:
            env: an environment with the gymnax interface.
            env_params: its parameters.

        Returns:
            A copy of this network with `spaces` set, which is ready for `init` and `apply`.
        """
        observation, spaces = infer_observation_spaces(env, env_params)
        return self.for_spaces(observation, spaces.values(), read_space(env.action_space(env_params)), "action_mask")

    @nn.nowrap
    def _get_spaces(self) -> EnvironmentSpaces:
        if self.spaces is None:
            raise ValueError(
                f"{type(self).__name__}.spaces is None, so its input and output sizes are unknown. "
                "Pass the network to an agent, or call .for_env(env, env_params) first."
            )
        return self.spaces

    @nn.nowrap
    def _apply_heads(self, features: jax.Array) -> PyTree:
        if self.outputs == "value":
            return self._apply_value_head(features)
        subspaces, structure = jax.tree.flatten(self._get_spaces().action)
        heads = [self._apply_action_head(features, space, f"action_{i}") for i, space in enumerate(subspaces)]
        return self._attach_value(jax.tree.unflatten(structure, heads), features)

    @nn.nowrap
    def _attach_value(self, policy: PyTree, features: jax.Array) -> PyTree:
        return (policy, self._apply_value_head(features)) if self.outputs == "both" else policy

    @nn.nowrap
    def _apply_value_head(self, features: jax.Array) -> jax.Array:
        return nn.Dense(1, kernel_init=_HEAD_INITIALIZER, name="value")(features)[0]

    @nn.nowrap
    def _apply_action_head(self, features: jax.Array, space: Discrete | Box, name: str) -> jax.Array | Gaussian:
        size = math.prod(space.shape)
        if isinstance(space, Discrete):
            logits = nn.Dense(size * space.n, kernel_init=_HEAD_INITIALIZER, name=name)(features)
            return logits.reshape(*space.shape, space.n)
        check_range("log_std", self.log_std, -20, 20)
        mean = nn.Dense(size, kernel_init=_HEAD_INITIALIZER, name=name)(features)
        log_std = self.param(f"{name}_log_std", lambda _: jnp.full(size, self.log_std, jnp.float32))
        if self.squash:
            check_bounded(space)
        return make_box_distribution(mean, log_std, space, self._is_squashed(name))

    @nn.nowrap
    def _is_squashed(self, head_name: str) -> jax.Array | bool:
        """With `squash=None` the flag is a stored variable, so that loaded parameters act as they did in training."""
        if self.squash is not None:
            return bool(self.squash)
        if self.is_initializing():
            self.put_variable("squashed", head_name, jnp.float32(1))  # a float, because jax.grad rejects booleans
        return jnp.asarray(self.get_variable("squashed", head_name, 1.0)) > 0
