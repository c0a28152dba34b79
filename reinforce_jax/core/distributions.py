"""Action distributions, with the method names of distrax."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from reinforce_jax.core.arrays import cast_to_float, convert_array
from reinforce_jax.utils.typing import PyTree

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_MASKED_LOGIT = -1e9  # finite, because −inf would make p·log p NaN in user code


class Distribution(Protocol):
    """A distribution that a network returns. `entropy` and `mode` are required only by the features that use them.

    There are two optional extensions. `noise(key)` with `sample_from(noise)` splits `sample` in two, so that the noise
    of many steps is drawn at once; the noise may depend only on shapes. `to_action(sample)` maps a sample to the action
    that the environment receives.
    """

    def sample(self, *, seed: jax.Array) -> PyTree: ...
    def log_prob(self, action: PyTree, /) -> jax.Array: ...
    def entropy(self) -> jax.Array: ...
    def mode(self) -> PyTree: ...


def is_distribution(output: object) -> bool:
    return hasattr(output, "log_prob")


def _check_trailing_shape(name: str, shape: tuple[int, ...], other_name: str, other_shape: tuple[int, ...]) -> None:
    if shape[len(shape) - len(other_shape) :] != other_shape:
        raise ValueError(
            f"{name} has shape {list(shape)}, which does not end in {list(other_shape)}, the shape of {other_name}. "
            "Broadcasting them would give a wrong result: reshape or squeeze one of them."
        )


def to_boolean_mask(mask: ArrayLike) -> jax.Array:
    """Convert an action mask `[..., A]` to booleans.

    A row with a positive element allows its positive elements. Any other row is additive, and allows its zeros.

    >>> to_boolean_mask(jnp.array([[1.0, 1.0, 0.0], [0.0, 0.0, -1e9]])).tolist()
    [[True, True, False], [True, True, False]]
    """
    mask = jnp.asarray(mask)
    if mask.dtype == bool:
        return mask
    return jnp.where((mask > 0).any(-1, keepdims=True), mask > 0, mask == 0)


def unmask_empty_rows(mask: jax.Array) -> jax.Array:
    """Allow every action in the rows of `mask` that allow none."""
    return mask | ~mask.any(-1, keepdims=True)


@jax.tree_util.register_pytree_node_class
class Categorical:
    """A distribution over A actions, with π(a) ∝ mask_a·exp(logits_a).

    Args:
        logits: unnormalised log-probabilities `[..., A]`.
        mask: `[A]`, or any other suffix of the shape of `logits`. It is true or 1 on the allowed actions, or additive:
            0 on the allowed actions and negative elsewhere. A row that allows no action, as at the end of many
            episodes, is treated as unmasked.

    >>> Categorical(jnp.array([0.0, 0.0, 1000.0]), mask=jnp.array([1, 1, 0])).probs.tolist()
    [0.5, 0.5, 0.0]
    """

    def __init__(self, logits: ArrayLike, mask: ArrayLike | None = None) -> None:
        self._unmasked_logits, self.mask = logits, mask

    def tree_flatten(self) -> tuple[tuple, None]:
        return (self._unmasked_logits, self.mask), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> Categorical:
        return cls(*children)

    def _mask_logits(self, fill_value: float = -np.inf) -> jax.Array:
        logits = cast_to_float(jnp.asarray(self._unmasked_logits))
        if self.mask is None:
            return logits
        mask = to_boolean_mask(self.mask)
        _check_trailing_shape("logits", logits.shape, "the action mask", mask.shape)
        return jnp.where(jnp.broadcast_to(unmask_empty_rows(mask), logits.shape), logits, fill_value)

    @property
    def logits(self) -> jax.Array:
        """The logits `[..., A]`, with −1e9 for the masked actions."""
        return self._mask_logits(_MASKED_LOGIT)

    @property
    def probs(self) -> jax.Array:
        """The probabilities `[..., A]`, with 0 for the masked actions."""
        return jax.nn.softmax(self._mask_logits())

    def noise(self, key: jax.Array) -> jax.Array:
        """Draw the Gumbel noise `[..., A]` for `sample_from`."""
        return jax.random.gumbel(key, np.shape(self._unmasked_logits), self._mask_logits().dtype)

    def sample_from(self, noise: jax.Array) -> jax.Array:
        """The action indices `[...]` that `noise` selects: argmax(logits + noise)."""
        return jnp.argmax(self._mask_logits() + noise, -1)

    def sample(self, *, seed: jax.Array) -> jax.Array:
        """Sample action indices `[...]` with the PRNG key `seed`."""
        return self.sample_from(self.noise(seed))

    def mode(self) -> jax.Array:
        """The indices `[...]` of the most probable actions."""
        return jnp.argmax(self._mask_logits(), -1)

    def log_prob(self, action: ArrayLike) -> jax.Array:
        """log π `[...]` of the indices `action` `[...]`. It is −inf for a masked or out-of-range index."""
        log_probs, action = jax.nn.log_softmax(self._mask_logits()), convert_array("action", action).astype(jnp.int32)
        _check_trailing_shape("action", action.shape, "the logits' leading axes", log_probs.shape[:-1])
        # Unlike a gather, a select needs no scatter in its gradient.
        is_selected = jax.nn.one_hot(action, log_probs.shape[-1], dtype=bool)
        log_prob = jnp.where(is_selected, jnp.broadcast_to(log_probs, is_selected.shape), 0).sum(-1)
        return jnp.where((action >= 0) & (action < log_probs.shape[-1]), log_prob, -jnp.inf)

    def entropy(self) -> jax.Array:
        """−Σ_a π(a)·log π(a), of shape `[...]`."""
        log_probs = jax.nn.log_softmax(self._mask_logits())
        return -jnp.sum(jnp.exp(log_probs) * jnp.where(log_probs == -jnp.inf, 0, log_probs), -1)


class Gaussian(struct.PyTreeNode):
    """A normal distribution with diagonal covariance: a = μ + σ·ε, with ε ~ N(0, I).

    Attributes:
        mean: μ, `[..., A]`. The last axis is one action.
        log_std: log σ, a scalar, `[A]`, or shaped like `mean`.

    >>> round(float(Gaussian(jnp.zeros(1), jnp.zeros(1)).log_prob(jnp.array([3.0]))), 4)
    -5.4189
    """

    mean: jax.Array
    log_std: jax.Array

    def _broadcast_parameters(self) -> tuple[jax.Array, jax.Array]:
        mean = jnp.asarray(self.mean, float)
        log_std = jnp.asarray(self.log_std, mean.dtype)
        _check_trailing_shape("mean", mean.shape, "log_std", log_std.shape)
        return mean, jnp.broadcast_to(log_std, mean.shape)

    def _sum_action_axis(self, terms: jax.Array) -> jax.Array:
        return terms.sum(-1) if jnp.ndim(self.mean) else terms

    def noise(self, key: jax.Array) -> jax.Array:
        """Draw ε `[..., A]` for `sample_from`."""
        return jax.random.normal(key, jnp.shape(self.mean))

    def sample_from(self, noise: jax.Array) -> jax.Array:
        """μ + σ·`noise`, of shape `[..., A]`."""
        mean, log_std = self._broadcast_parameters()
        return mean + jnp.exp(log_std) * noise

    def sample(self, *, seed: jax.Array) -> jax.Array:
        """Draw a sample `[..., A]` with the PRNG key `seed`."""
        return self.sample_from(self.noise(seed))

    def mode(self) -> jax.Array:
        """μ, of shape `[..., A]`."""
        mean, _ = self._broadcast_parameters()
        return mean

    def log_prob(self, action: ArrayLike) -> jax.Array:
        """The log-density `[...]` of `action` `[..., A]`."""
        action = jnp.asarray(action, float)
        _check_trailing_shape("action", action.shape, "the mean", jnp.shape(self.mean))
        mean, log_std = (jnp.broadcast_to(parameter, action.shape) for parameter in self._broadcast_parameters())
        return self._sum_action_axis(-0.5 * jnp.square((action - mean) * jnp.exp(-log_std)) - log_std - _LOG_SQRT_2PI)

    def entropy(self) -> jax.Array:
        """Σ_j (log σ_j + ½·log 2πe), of shape `[...]`."""
        _, log_std = self._broadcast_parameters()
        return self._sum_action_axis(log_std + 0.5 + _LOG_SQRT_2PI)


class SquashedGaussian(Gaussian):
    """A Gaussian sample u, mapped smoothly to an action a between `low` and `high`, element by element.

        a = low + (high − low)·(tanh(u) + 1) / 2    with two finite bounds
        a = low + softplus(u)                       with only a lower bound
        a = high − softplus(−u)                     with only an upper bound
        a = u                                       with neither

    `sample` and `mode` return u, and `log_prob` takes u, because tanh cannot be inverted where it saturates.

    Attributes:
        mean: the mean of u, `[..., A]`.
        log_std: the log standard deviation of u, a scalar, `[A]`, or shaped like `mean`.
        low: the lower bounds, a scalar or `[A]`. −inf means unbounded.
        high: the upper bounds, likewise.
    """

    low: ArrayLike = -1.0
    high: ArrayLike = 1.0

    def _broadcast_bounds(self, sample: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """`(has_low, has_high, low, high)` shaped like `sample`, with 0 for each infinite bound."""
        low, high = (jnp.full_like(sample, jnp.asarray(bound, float), float) for bound in (self.low, self.high))
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        return has_low, has_high, jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)

    def _compute_log_det_jacobian(self, sample: jax.Array) -> jax.Array:
        has_low, has_high, low, high = self._broadcast_bounds(sample)
        has_both = has_low & has_high
        # da/du is 2·width·sigmoid(2u)·sigmoid(−2u) with two bounds, and sigmoid(u) or sigmoid(−u) with one.
        x = jnp.where(has_both, 2 * sample, sample)
        log_sigmoid = jax.nn.log_sigmoid(x)
        log_derivative = jnp.where(has_low, log_sigmoid, 0) + jnp.where(has_high, log_sigmoid - x, 0)
        # An element with low = high has no density. A width of 2 keeps its log-probability finite.
        width = jnp.where(high > low, high - low, 2)
        return self._sum_action_axis(log_derivative + jnp.where(has_both, jnp.log(2 * width), 0))

    def to_action(self, sample: jax.Array) -> jax.Array:
        """Map the sample u `[..., A]` to the action a `[..., A]`."""
        has_low, has_high, low, high = self._broadcast_bounds(sample)
        two_sided = low + (jnp.tanh(sample) + 1) * ((high - low) / 2)
        one_sided = jnp.where(has_low, low + jax.nn.softplus(sample), high - jax.nn.softplus(-sample))
        return jnp.where(has_low & has_high, two_sided, jnp.where(has_low | has_high, one_sided, sample))

    def log_prob(self, action: ArrayLike) -> jax.Array:
        """The log-density `[...]` of `to_action(u)`, given the sample u `[..., A]` as `action`."""
        return super().log_prob(action) - self._compute_log_det_jacobian(jnp.asarray(action, float))

    def entropy(self) -> jax.Array:
        """The entropy `[...]` of a: that of u plus E[log |da/du|], by 16-point Gauss-Hermite quadrature."""
        nodes, weights = (jnp.asarray(array, float) for array in np.polynomial.hermite_e.hermegauss(16))

        def compute_term(node: jax.Array, weight: jax.Array) -> jax.Array:
            return weight * self._compute_log_det_jacobian(self.sample_from(node))

        terms = jax.vmap(compute_term)(nodes, weights)
        return super().entropy() + terms.sum(0) / math.sqrt(2 * math.pi)


class Joint(struct.PyTreeNode):
    """The distribution of one pytree-valued action, with an independent component for each leaf of `structure`."""

    parts: tuple
    structure: Any = struct.field(pytree_node=False)

    @staticmethod
    def from_output(output: PyTree) -> Joint:
        """Wrap a policy's output: logits, a distribution, or a tuple or dict of those."""
        leaves, structure = jax.tree.flatten(output, is_leaf=is_distribution)
        return Joint(tuple(leaf if is_distribution(leaf) else Categorical(leaf) for leaf in leaves), structure)

    @property
    def unwrapped(self) -> Distribution:
        """The only component if the action is a single array, and otherwise this distribution."""
        return self.parts[0] if jax.tree_util.treedef_is_leaf(self.structure) else self

    def _zip_parts(self, sample: PyTree) -> zip:
        return zip(self.parts, self.structure.flatten_up_to(sample), strict=True)

    def noise(self, key: jax.Array) -> list:
        """The noise of each component. A component without a `noise` method gets a PRNG key."""
        keys = [key] if len(self.parts) == 1 else jax.random.split(key, len(self.parts))
        return [part.noise(key) if hasattr(part, "noise") else key for part, key in zip(self.parts, keys, strict=True)]

    def sample_from(self, noise: list) -> PyTree:
        return self.structure.unflatten(
            part.sample_from(part_noise) if hasattr(part, "noise") else part.sample(seed=part_noise)
            for part, part_noise in zip(self.parts, noise, strict=True)
        )

    def sample(self, *, seed: jax.Array) -> PyTree:
        return self.sample_from(self.noise(seed))

    def mode(self) -> PyTree:
        try:
            return self.structure.unflatten(_call_optional_method(part, "mode") for part in self.parts)
        except NotImplementedError as error:
            raise ValueError(
                "Greedy actions need mode(), which the network's distribution does not implement. "
                "Implement it, or sample the actions instead."
            ) from error

    def to_action(self, sample: PyTree) -> PyTree:
        return self.structure.unflatten(
            part.to_action(leaf) if hasattr(part, "to_action") else leaf for part, leaf in self._zip_parts(sample)
        )

    def log_prob(self, sample: PyTree) -> jax.Array:
        return jnp.asarray(sum(jnp.sum(part.log_prob(leaf)) for part, leaf in self._zip_parts(sample)), jnp.float32)

    def entropy(self) -> jax.Array:
        return jnp.asarray(sum(jnp.sum(_call_optional_method(part, "entropy")) for part in self.parts), jnp.float32)


def _call_optional_method(distribution: Distribution, name: str) -> PyTree:
    if not hasattr(distribution, name):
        raise NotImplementedError(f"{type(distribution).__name__} has no {name}().")
    return getattr(distribution, name)()
