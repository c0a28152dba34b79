"""An attention policy for items with pairwise distances.

Lengths are measured in units of the mean item spacing, which is 1/√I in the unit square. The distance to a nearest
neighbour is then about 0.5 for any number of items I, so the parameters transfer between instance sizes.
The unnamed constants below shift and scale each feature to approximately unit magnitude.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.distributions import to_boolean_mask
from reinforce_jax.networks.attention import (
    EncoderLayer,
    ItemCarry,
    append_standardized,
    check_head_count,
    read_entry,
    read_float_entry,
    read_item_features,
)
from reinforce_jax.networks.base import BuiltInNetwork
from reinforce_jax.utils.indexing import gather_rows
from reinforce_jax.utils.typing import PyTree

_WIDE_DECAY_RATE, _NARROW_DECAY_RATE = 1.5, 5.0  # of a neighbour's weight with its distance
_MEAN_UNIT_SQUARE_DISTANCE = 0.52  # between two uniformly random points
_INITIAL_DISTANCE_COEFFICIENT = -2.0  # makes the initial policy similar to the nearest-neighbour heuristic


def _make_dense(width: int, name: str, variance: float = 1.0, use_bias: bool = True) -> nn.Dense:
    initializer = nn.initializers.variance_scaling(variance, "fan_in", "normal")
    return nn.Dense(width, use_bias, kernel_init=initializer, name=name)


def _compute_closeness(distances: jax.Array, decay_rate: float) -> jax.Array:
    """exp(−decay_rate·distances) `[I, I]`, with a zero diagonal."""
    return jnp.where(jnp.eye(len(distances), dtype=bool), 0, jnp.exp(-decay_rate * distances))


class SpatialAttention(BuiltInNetwork):
    """A policy over I items with pairwise distances, whose parameters do not depend on I.

    `initial_carry` encodes the items once per episode, with attention scores that decrease with distance. A step uses
    no attention. It computes a query and coefficients c from the current state, and scores every item:

        logit_i = query·target_i + Σ_k c_k·feature_ki

    The features of an item are its distance from each pointer and anchor, its mean distance from the remaining items,
    their density around it, and how closely its load matches the remaining capacity.

    The string fields name observation entries by their dotted paths.

    Attributes:
        points: an entry `[I, D]` of positions in the unit square or cube.
        pairs: in place of `points`, an entry `[I, I]` of distances in any unit, from each row to each column.
        items: other entries `[I]` or `[I, F]` that are constant during an episode.
        pointers: entries that hold an item's index, or −1 for none. The first is the current item.
        anchors: the indices of items with a special role, such as a depot.
        loads: an entry `[I]` of each item's demand, as a fraction of the capacity.
        room: with `loads`, the scalar entry of the remaining fraction of the capacity.
        context: any other entries. Their shapes must not depend on I.
        left: the boolean entry `[I]` of the items that remain to be selected.
        width: the size of an item's encoding.
        layers: the number of encoder layers.
        heads: the number of attention heads, which must divide `width`.
    """

    points: str = ""
    pairs: str = ""
    items: Sequence[str] = ()
    pointers: Sequence[str] = ()
    anchors: Sequence[int] = ()
    loads: str = ""
    room: str = ""
    context: Sequence[str] = ()
    left: str = "action_mask"
    width: int = 64
    layers: int = 2
    heads: int = 4

    @nn.nowrap
    def _check_fields(self) -> None:
        if bool(self.points) == bool(self.pairs) or not self.pointers:
            raise ValueError("SpatialAttention needs either `points` or `pairs`, and the current item in `pointers`.")
        if bool(self.loads) != bool(self.room):
            raise ValueError(f"loads is {self.loads!r} and room is {self.room!r}. Set them together, or set neither.")
        check_head_count(self.width, self.heads)

    @nn.nowrap
    def _read_geometry(self, observation: PyTree) -> tuple[jax.Array, jax.Array]:
        """The centred positions `[I, D]`, with D = 0 for `pairs`, and the distances `[I, I]`, in item spacings."""
        entry = read_float_entry(observation, self.points or self.pairs)
        count = len(entry) if entry.ndim == 2 else 0
        if not count or (self.pairs and entry.shape[1] != count) or any(not 0 <= i < count for i in self.anchors):
            raise ValueError(
                f"The entry {self.points or self.pairs} has shape {list(entry.shape)}. SpatialAttention needs "
                "points [I, D] or pairs [I, I], and anchors from 0 to I − 1."
            )
        if self.pairs:
            return entry[:, :0], entry * (_MEAN_UNIT_SQUARE_DISTANCE * count**0.5 / (entry.mean() + 1e-30))
        points = (entry - 0.5) * count ** (1 / entry.shape[1])
        return points, jnp.sqrt(sum(jnp.square(axis[None] - axis[:, None]) for axis in points.T))

    @nn.nowrap
    def _compute_static_features(self, observation: PyTree, points: jax.Array, distances: jax.Array) -> jax.Array:
        """The encoder's inputs `[I, F]`."""
        side = len(points) ** 0.5
        features = [points * (3.5 / side)]
        for decay_rate in (_WIDE_DECAY_RATE, _NARROW_DECAY_RATE):  # the neighbours' density, and their mean offset
            weights = _compute_closeness(distances, decay_rate)
            density = weights.sum(1, keepdims=True) + 1e-6
            features += [0.7 * jnp.log(density), 2.5 * (weights @ points - points * density) / density]
        for anchor in self.anchors:
            offset, distance = points - points[anchor][None], distances[:, anchor, None]
            is_anchor = jax.nn.one_hot(anchor, len(points), dtype=jnp.float32)[:, None]
            features += [offset * (2.5 / side), distance * (4 / side) - 2, offset / (distance + 1e-6), 3 * is_anchor]
        if self.loads:
            features.append(10 * read_item_features(observation, [self.loads]) - 1.2)
        if self.items:
            features.append(append_standardized(read_item_features(observation, self.items)))
        return jnp.concatenate(features, -1)

    @nn.compact
    def initial_carry(self, observation: PyTree) -> ItemCarry:
        """Encode the items of an episode's first `observation`, as the carry that every step reads."""
        self._check_fields()
        points, distances = self._read_geometry(observation)
        items = _make_dense(self.width, "embed")(self._compute_static_features(observation, points, distances))
        for layer in range(self.layers):
            items = EncoderLayer(self.heads, name=f"encoder_{layer}")(items, distances)
        tables = _make_dense((2 + len(self.pointers)) * self.width, "tables", use_bias=False)(items)
        targets, values, *queries = jnp.split(tables, 2 + len(self.pointers), -1)
        # Neighbours have similar encodings, so the targets also hold the geometry that distinguishes them.
        geometry = [points.T, *(distances[None, :, anchor] for anchor in self.anchors)]
        return {
            "targets": jnp.concatenate([targets.T * (4 / self.width**0.5), *geometry]),
            "values": 2 * values,
            "queries": jnp.stack(queries),
            "points": points,
            "distances": distances,
            "closeness": _compute_closeness(distances, _WIDE_DECAY_RATE),
        }

    @nn.nowrap
    def _compute_capacity_features(self, observation: PyTree, remaining: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A summary `[5]` of the capacity and remaining loads, and how closely each load `[I]` fills the capacity."""
        loads, capacity = read_float_entry(observation, self.loads), read_float_entry(observation, self.room)
        excess_load = (remaining * loads).sum() - capacity
        phase = 2 * np.pi * excess_load  # encodes the fractional part, which is the load of the last trip
        summary = [
            3 * capacity - 1.5,
            jnp.minimum(8 * capacity, 2) - 1,
            jnp.clip(excess_load, -1, 1),
            jnp.sin(phase),
            jnp.cos(phase),
        ]
        return jnp.stack(summary), jnp.exp(-10 * jnp.abs(capacity - loads))

    @nn.compact
    def __call__(self, carry: ItemCarry, observation: PyTree) -> tuple[ItemCarry, PyTree]:
        """Score the items for one step.

        Args:
            carry: the result of `initial_carry`.
            observation: one observation, without a batch axis.

        Returns:
            The unchanged carry, and the unmasked logits `[I]`, or `(logits, value)` if `outputs` is "both".
        """
        points, distances, closeness = jax.lax.stop_gradient([carry["points"], carry["distances"], carry["closeness"]])
        remaining = to_boolean_mask(read_entry(observation, self.left)).astype(jnp.float32)
        mean_weights = remaining / jnp.maximum(remaining.sum(), 1)  # a matmul with these averages the remaining items
        pointers = [read_entry(observation, path) for path in self.pointers]
        indices = [jnp.maximum(pointer, 0) for pointer in pointers]

        def gather_pointer_row(table: jax.Array, k: int) -> jax.Array:
            return jnp.where(pointers[k] >= 0, gather_rows(table, indices[k]), 0)

        # The features `[I]` that are added to the logits.
        pointer_distances = [gather_pointer_row(distances, k) for k in range(len(pointers))]
        mean_distances = mean_weights @ distances
        item_features = [*pointer_distances, 2 * mean_distances, 0.5 * jnp.log(remaining @ closeness + 1e-3)]

        # The features of the current state, from which the query is computed.
        current = indices[0]
        landmarks: list = [*indices[1:], *map(np.int32, self.anchors)]
        position, neighbors = gather_rows(points, current), remaining * gather_rows(closeness, current)
        lengths = [mean_distances[current], *(pointer_distances[0][landmark] for landmark in landmarks)]
        scalars = [2 * remaining.mean() - 1, 0.5 * jnp.log(neighbors.sum() + 1e-3), *(0.5 * x - 1.5 for x in lengths)]
        context = [
            jnp.stack(scalars),
            0.4 * (mean_weights @ points - position),
            1.5 * (neighbors @ points - position * neighbors.sum()) / (neighbors.sum() + 1e-9),
            *(0.3 * (gather_rows(points, landmark) - position) for landmark in landmarks),
            *(read_float_entry(observation, path).ravel() for path in self.context),
        ]
        if self.loads:
            capacity_summary, capacity_match = self._compute_capacity_features(observation, remaining)
            context.append(capacity_summary)
            item_features.append(capacity_match)

        query = mean_weights @ carry["values"] + _make_dense(self.width, "context", 2.0)(jnp.concatenate(context))
        for k, table in enumerate(carry["queries"]):
            query += gather_pointer_row(table, k)
        hidden = nn.relu(_make_dense(self.width, "hidden")(query))

        # One coefficient for each row of the targets, then one for each item feature.
        target_count = len(carry["targets"])
        coefficients = _make_dense(target_count + len(item_features), "pointer", 0.05)(hidden)
        bias = np.zeros(len(coefficients), np.float32)
        bias[target_count] = _INITIAL_DISTANCE_COEFFICIENT
        coefficients += bias + 0.1 * jnp.pad(query, (0, len(coefficients) - self.width))
        logits = coefficients[:target_count] @ carry["targets"]
        logits += sum(coefficients[target_count + k] * feature for k, feature in enumerate(item_features))
        return carry, self._attach_value(logits, hidden)
