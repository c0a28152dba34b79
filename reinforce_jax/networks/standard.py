"""Feed-forward, convolutional and recurrent networks."""

import dataclasses
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from reinforce_jax.core.spaces import Discrete
from reinforce_jax.networks.base import BuiltInNetwork
from reinforce_jax.networks.inputs import encode_entry, find_counters, has_channels_first
from reinforce_jax.utils.tree_paths import is_subpath
from reinforce_jax.utils.typing import PyTree
from reinforce_jax.utils.validation import make_unknown_name_error


class MLP(BuiltInNetwork):
    """A multilayer perceptron on the concatenation of all flattened observation entries.

    `Discrete` entries are one-hot encoded. The fields `outputs`, `squash` and `log_std` configure the heads.

    Attributes:
        hidden: the width of each hidden layer.
        activation: the function applied after each hidden layer.
        counters: the dotted paths of the `Discrete` entries to encode as index / n instead of one-hot. Default: those
            with more than 1024 values, or more than 32 and a name such as `step_count`, unless there is only one entry.
        channels: the channel axis of images, "first" or "last", for the subclasses. Default: inferred from the shape.
    """

    hidden: Sequence[int] = (64, 64)
    activation: Callable[[jax.Array], jax.Array] = nn.tanh
    _: dataclasses.KW_ONLY
    counters: Sequence[str] | None = None
    channels: str | None = None

    @nn.nowrap
    def _is_image(self, leaf: jax.Array) -> bool:
        return False

    @nn.nowrap
    def _encode_entries(self, observation: PyTree) -> list[jax.Array]:
        spaces, mask_path = self._get_spaces().observation, self._get_spaces().mask_path
        counters = find_counters(spaces) if self.counters is None else self.counters
        counters = [counters] if isinstance(counters, str) else counters
        discrete_names = [name for name, space in spaces.items() if isinstance(space, Discrete)]
        for name in counters:
            if name not in discrete_names:
                raise make_unknown_name_error("Discrete entry of the observation", name, discrete_names)
        return [
            encode_entry(jnp.asarray(leaf), space, is_counter=name in counters, is_mask=is_subpath(name, mask_path))
            for leaf, (name, space) in zip(jax.tree.leaves(observation), spaces.items(), strict=True)
        ]

    @nn.nowrap
    def _flatten_entry(self, leaf: jax.Array) -> jax.Array:
        """Flatten `leaf`, after convolutions if it is an image."""
        if self.channels not in (None, "first", "last"):
            raise make_unknown_name_error("value of channels", str(self.channels), ("first", "last"))
        is_channels_first = has_channels_first(leaf.shape) if self.channels is None else self.channels == "first"
        image = jnp.moveaxis(leaf, 0, -1) if is_channels_first and leaf.ndim == 3 else leaf
        return (self._convolve_image(image) if self._is_image(image) else leaf).ravel()

    @nn.nowrap
    def _convolve_image(self, image: jax.Array) -> jax.Array:
        image = image.reshape(*image.shape[:2], -1)
        while True:
            stride = 2 if min(image.shape[:2]) > 12 else 1
            image = nn.relu(nn.Conv(16, (3, 3), stride, padding="VALID")(image))
            if min(image.shape[:2]) <= 12:
                return image

    @nn.nowrap
    def _compute_features(self, observation: PyTree) -> jax.Array:
        features = jnp.concatenate([self._flatten_entry(leaf) for leaf in self._encode_entries(observation)])
        for width in self.hidden:
            features = self.activation(nn.Dense(width)(features))
        return features

    @nn.compact
    def __call__(self, observation: PyTree) -> PyTree:
        """Apply the network.

        Args:
            observation: one observation, without a batch axis.

        Returns:
            The policy (logits `[*shape, n]` or a Gaussian for each action subspace), the scalar value, or the pair
            of both, as `outputs` selects.
        """
        return self._apply_heads(self._compute_features(observation))


class CNN(MLP):
    """An `MLP` that first convolves every entry of shape `[H, W]`, `[H, W, C]` or `[C, H, W]`, from 3×3 on.

    The convolutions are 3×3, with 16 channels and ReLU. They have stride 2 and repeat until H or W is at most 12;
    an image that is already so small gets one with stride 1. The fields are those of `MLP`.
    """

    @nn.nowrap
    def _is_image(self, leaf: jax.Array) -> bool:
        return leaf.ndim in (2, 3) and min(leaf.shape[:2]) >= 3


class Default(MLP):
    """The default network: an `MLP` that applies the convolutions of `CNN` only to entries that look like images.

    Those are entries with a channel axis from 5×5 on, and entries `[H, W]` from 16×16 on. The fields are `MLP`'s.
    """

    @nn.nowrap
    def _is_image(self, leaf: jax.Array) -> bool:
        return leaf.ndim in (2, 3) and min(leaf.shape[:2]) >= (5 if leaf.ndim == 3 else 16)


class Recurrent(Default):
    """The layers of `Default`, followed by a recurrent cell. The remaining fields are those of `MLP`.

    Attributes:
        hidden: the width of each layer before the cell.
        cell: any Flax RNN cell. Default: a GRU as wide as the last layer, or 64 wide without layers.
    """

    hidden: Sequence[int] = (64,)
    cell: nn.RNNCellBase | None = None

    @property
    def _cell_width(self) -> int:
        return self.hidden[-1] if self.hidden else 64

    def initial_carry(self, observation: PyTree) -> PyTree:
        """The cell's state before the first step. It does not depend on `observation`."""
        cell = self.cell or nn.GRUCell(self._cell_width, parent=None)
        return cell.initialize_carry(jax.random.key(0), (self._cell_width,))

    @nn.compact
    def __call__(self, carry: PyTree, observation: PyTree) -> tuple[PyTree, PyTree]:  # type: ignore[override]
        """Apply the network for one step.

        Args:
            carry: the cell's state, from `initial_carry` or from the previous step.
            observation: one observation, without a batch axis.

        Returns:
            The next carry, and an output like that of `MLP`.
        """
        carry, features = (self.cell or nn.GRUCell(self._cell_width))(carry, self._compute_features(observation))
        return carry, self._apply_heads(features)
