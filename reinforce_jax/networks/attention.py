"""An attention policy that selects one item of a set, after Kool, van Hoof and Welling (2019).

In shapes, I is the number of items, F the number of features, H the number of heads and D the size of a head.
"""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.distributions import to_boolean_mask
from reinforce_jax.networks.base import BuiltInNetwork
from reinforce_jax.utils.tree_paths import get_entry, get_leaves_by_name
from reinforce_jax.utils.typing import PyTree
from reinforce_jax.utils.validation import make_unknown_name_error

type ItemCarry = dict[str, jax.Array]


def read_entry(observation: PyTree, path: str) -> jax.Array:
    if (entry := get_entry(observation, path)) is None:
        raise make_unknown_name_error("observation entry", path, get_leaves_by_name(observation))
    return jnp.asarray(entry)


def read_float_entry(observation: PyTree, path: str) -> jax.Array:
    return read_entry(observation, path).astype(jnp.float32)


def read_item_features(observation: PyTree, paths: Sequence[str]) -> jax.Array:
    """Concatenate entries `[I]` or `[I, F]` along the feature axis."""
    entries = [read_float_entry(observation, path) for path in paths]
    return jnp.concatenate([entry.reshape(len(entry), -1) for entry in entries], -1)


def append_standardized(features: jax.Array) -> jax.Array:
    """Append a copy of `features` `[I, F]` that is standardised over the items, so that some inputs have unit scale."""
    standardized = (features - features.mean(0, keepdims=True)) * jax.lax.rsqrt(features.var(0, keepdims=True) + 1e-12)
    return jnp.concatenate([features, standardized], -1)


def check_head_count(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"width is {width} and heads is {heads}. Make width a multiple of heads.")


def _apply_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, adjust_scores: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Attention of queries `[H, Q, D]` over keys `[H, D, I]` and values `[H, I, D]`, as `[Q, H·D]`."""
    scores = adjust_scores(queries @ keys / keys.shape[1] ** 0.5)
    return (jax.nn.softmax(scores) @ values).transpose(1, 0, 2).reshape(queries.shape[1], -1)


def _split_heads(array: jax.Array, head_count: int) -> jax.Array:
    """Reshape `[I, H·D]` to `[H, I, D]`."""
    return array.reshape(len(array), head_count, -1).transpose(1, 0, 2)


class EncoderLayer(nn.Module):
    """A Transformer encoder layer. Each head subtracts a learned multiple of `distances` `[I, I]` from its scores."""

    heads: int

    @nn.compact
    def __call__(self, items: jax.Array, distances: jax.Array | None = None) -> jax.Array:
        def add_distance_bias(scores: jax.Array) -> jax.Array:
            if distances is None:
                return scores
            # As in ALiBi, the initial slopes are geometric, so that the heads range from global to local.
            initial_log_slopes = np.log(np.geomspace(0.5, 4, self.heads, dtype=np.float32))
            slopes = jnp.exp(self.param("log_slopes", lambda _: jnp.array(initial_log_slopes)))
            return scores - slopes[:, None, None] * distances[None]

        width = items.shape[-1]
        queries, keys, values = (_split_heads(nn.Dense(width, use_bias=False)(items), self.heads) for _ in range(3))
        attended = _apply_attention(queries, keys.mT, values, add_distance_bias)
        items = items + nn.Dense(width, kernel_init=nn.initializers.zeros)(attended)
        return nn.LayerNorm()(items + nn.Dense(width)(nn.relu(nn.Dense(2 * width)(items))))


class Attention(BuiltInNetwork):
    """An attention policy over I items, whose parameters do not depend on I.

    `initial_carry` encodes the items once per episode. Each step builds a query from the other entries, lets it attend
    to the allowed items, and scores every item against it:

        logit_i = clip·tanh(query·target_i / √width)

    The first five fields name observation entries by their dotted paths.

    Attributes:
        items: entries `[I]` or `[I, F]` that are constant during an episode, such as coordinates.
        flags: boolean entries `[I]` that change, such as which items are packed.
        pointers: entries that hold an item's index, or −1 for none, such as the current city.
        context: any other entries. Their shapes must not depend on I.
        allowed: the boolean entry `[I]` of the items to attend to.
        width: the size of an item's encoding.
        layers: the number of encoder layers.
        heads: the number of attention heads, which must divide `width`.
        clip: the bound on the logits, which maintains exploration. 0 removes the bound and the tanh.
    """

    items: Sequence[str] = ()
    flags: Sequence[str] = ()
    pointers: Sequence[str] = ()
    context: Sequence[str] = ()
    allowed: str = "action_mask"
    width: int = 64
    layers: int = 2
    heads: int = 4
    clip: float = 10.0

    @nn.compact
    def initial_carry(self, observation: PyTree) -> ItemCarry:
        """Encode the items of an episode's first `observation`, as the carry that every step reads."""
        if not self.items:
            raise ValueError("Attention's `items` is empty. Name at least one observation entry [I] or [I, F].")
        check_head_count(self.width, self.heads)
        features = read_item_features(observation, self.items)
        items = nn.Dense(self.width, name="embed")(append_standardized(features))
        for layer in range(self.layers):
            items = EncoderLayer(self.heads, name=f"encoder_{layer}")(items)

        project = functools.partial(nn.Dense, self.width, use_bias=False)
        query_inputs = jnp.concatenate([items, features], -1)
        table_count = 1 + len(self.flags) + len(self.pointers)  # the first table is for `allowed`
        query_tables = [nn.Dense(self.width, name=f"query_{i}")(query_inputs) for i in range(table_count)]
        return {
            "queries": jnp.concatenate(query_tables),
            "keys": _split_heads(project(name="keys")(items), self.heads).mT,
            "values": _split_heads(project(name="values")(items), self.heads),
            "targets": project(name="targets")(items).T,
        }

    @nn.compact
    def __call__(self, carry: ItemCarry, observation: PyTree) -> tuple[ItemCarry, PyTree]:
        """Score the items for one step.

        Args:
            carry: the result of `initial_carry`.
            observation: one observation, without a batch axis.

        Returns:
            The unchanged carry, and the unmasked logits `[I]`, or `(logits, value)` if `outputs` is "both".
        """
        allowed = to_boolean_mask(read_entry(observation, self.allowed))
        item_count = len(allowed)
        # Flags and pointers are both weights over the items, so one matmul reads all the query tables.
        weights = [allowed.astype(jnp.float32) / jnp.maximum(allowed.sum(dtype=jnp.float32), 1)]
        weights += [read_float_entry(observation, path) / item_count for path in self.flags]
        for path in self.pointers:
            weights.append(jax.nn.one_hot(read_entry(observation, path), item_count, dtype=jnp.float32))
        query = jnp.concatenate(weights) @ carry["queries"]
        if self.context:
            context = jnp.concatenate([read_float_entry(observation, path).ravel() for path in self.context])
            query = query + nn.Dense(self.width, name="context")(context)
        operands = (_split_heads(query[None], self.heads), carry["keys"], carry["values"])
        query = query + _apply_attention(*operands, lambda scores: jnp.where(allowed[None, None], scores, -1e9))[0]
        hidden = nn.relu(nn.Dense(self.width, name="hidden")(query))
        initializer = nn.initializers.variance_scaling(0.01, "fan_in", "normal")
        query = nn.Dense(self.width, kernel_init=initializer, name="pointer")(jnp.concatenate([query, hidden]))
        scores = query @ carry["targets"] / self.width**0.5
        logits = self.clip * jnp.tanh(scores) if self.clip else scores
        return carry, self._attach_value(logits, hidden)
