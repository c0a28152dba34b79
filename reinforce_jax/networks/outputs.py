"""Validation of a network's outputs against the action space, and application of the action mask."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from reinforce_jax.core.distributions import Categorical, is_distribution, to_boolean_mask, unmask_empty_rows
from reinforce_jax.core.spaces import Box, Discrete, SpaceTree
from reinforce_jax.utils.tree_paths import get_entry
from reinforce_jax.utils.typing import PyTree


def convert_policy_output(output: PyTree, space: SpaceTree, mask: PyTree, name: str) -> PyTree:
    """Validate a policy output against `space`, and apply `mask`. Error messages refer to the space as `name`."""
    if is_distribution(output) and not isinstance(space, Discrete) and mask is None:
        return output
    if isinstance(space, dict | tuple):
        return _convert_nested_output(output, space, mask, name)
    if isinstance(output, tuple | list | Mapping) and not is_distribution(output):
        raise ValueError(
            f"The network returns {len(output)} outputs for a single {name}. Return only the policy's, as in "
            "`lambda params, x: apply(params, x)[0]`. Only an agent whose baseline is value_head() takes a value too."
        )
    if isinstance(space, Discrete):
        return _convert_discrete_output(output, space, mask, name)
    if mask is not None:
        raise ValueError(f"The {name} space is a Box, which cannot be masked. Pass action_mask=None.")
    raise ValueError(f"The {name} space is a Box, but the network returns an array. Return Gaussian(mean, log_std).")


def _convert_nested_output(output: PyTree, space: dict | tuple, mask: PyTree, name: str) -> dict | tuple:
    if isinstance(space, dict):
        keys = list(space)
        has_same_keys = isinstance(output, Mapping) and set(output) == set(space)
    else:
        keys = list(range(len(space)))
        has_same_keys = isinstance(output, tuple | list) and len(output) == len(space)
    container = type(space).__name__
    if not has_same_keys:
        raise ValueError(f"The {name} space has the subspaces {keys}. Return a {container} with an output for each.")
    if hasattr(mask, "shape"):
        raise ValueError(f"The {name} space has the subspaces {keys}, but one mask. Provide a {container} of masks.")
    outputs = [
        convert_policy_output(output[key], space[key], get_entry(mask, str(key)), f"{name}.{key}") for key in keys
    ]
    return dict(zip(keys, outputs, strict=True)) if isinstance(space, dict) else tuple(outputs)


def _convert_discrete_output(output: PyTree, space: Discrete, mask: jax.Array | None, name: str) -> PyTree:
    logits = getattr(output, "logits", None) if is_distribution(output) else output
    expected_shape = (*space.shape, space.n)
    for subject, array in (("network's logits have", logits), ("action mask has", mask)):
        if array is not None and jnp.shape(array) != expected_shape:
            raise ValueError(
                f"The {subject} shape {list(jnp.shape(array))}, but the {name} space has {space.n} actions. "
                f"The expected shape for one observation is {list(expected_shape)}."
            )
    mask = resolve_action_mask(mask, space)
    if mask is None:
        return output
    if logits is None:
        raise ValueError("An action mask needs logits. Return logits, or mask them yourself and pass action_mask=None.")
    if isinstance(output, Categorical) and output.mask is not None:
        mask = mask & to_boolean_mask(output.mask)
    return Categorical(logits, mask)


def resolve_action_mask(mask: PyTree, space: SpaceTree) -> PyTree:
    """An observation's action mask as booleans in the structure of `space`, with None for each unmasked subspace."""
    if isinstance(space, dict):
        return {key: resolve_action_mask(get_entry(mask, str(key)), subspace) for key, subspace in space.items()}
    if isinstance(space, tuple):
        return tuple(resolve_action_mask(get_entry(mask, str(index)), subspace) for index, subspace in enumerate(space))
    if isinstance(space, Box):
        return None
    if space.index_mask is None:
        return None if mask is None else unmask_empty_rows(to_boolean_mask(mask))
    if mask is None:
        return jnp.asarray(space.index_mask)
    return unmask_empty_rows(to_boolean_mask(mask) & space.index_mask) & space.index_mask


def convert_value_output(value: PyTree) -> jax.Array:
    """Convert a network's value output to a float32 scalar."""
    if getattr(value, "size", None) != 1:
        raise ValueError(f"The value has shape {jax.tree.map(jnp.shape, value)}. Return one number per observation.")
    return value.reshape(()).astype(jnp.float32)


def check_sample(sample: PyTree, action_space: SpaceTree) -> None:
    spaces, expected_structure = jax.tree.flatten(action_space)
    leaves, actual_structure = jax.tree.flatten(sample)
    if actual_structure != expected_structure:  # type: ignore[operator]
        raise ValueError(
            f"The network's distribution samples {actual_structure}, but the action space is {expected_structure}. "
            "Return a distribution with the structure of the action space."
        )
    for space, leaf in zip(spaces, leaves, strict=True):
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        if leaf.size != math.prod(space.shape) or (isinstance(space, Discrete) and is_float):
            raise ValueError(
                f"The network's distribution samples {leaf.dtype}{list(leaf.shape)}, which does not fit the "
                f"action space, a {type(space).__name__} of shape {list(space.shape)}. Change its last layer."
            )
