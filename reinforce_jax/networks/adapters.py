"""Adapters from Linen, NNX, Equinox and plain functions to one `Network` interface, with or without a carry."""

import functools
import sys
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from reinforce_jax.utils import jax_internals
from reinforce_jax.utils.jaxpr_analysis import is_copy_only
from reinforce_jax.utils.prng import make_abstract_key
from reinforce_jax.utils.typing import PyTree

if TYPE_CHECKING:
    from reinforce_jax.utils.jax_internals import Jaxpr

type Model = Any  # an NNX or Equinox module; both libraries are imported only on use


class Network(NamedTuple):
    """A network as pure functions of one observation. `params` holds both the parameters and the constants.

    Attributes:
        init: `(key, observation) -> params`.
        apply: `(params, observation) -> output`, or if recurrent `(params, carry, observation) -> (carry, output)`.
        initial_carry: `(params, first_observation) -> carry`, or None for a feed-forward network.
        is_parameter: maps `params` to a tree of the same structure, with False for each constant.
        check_purity: takes the abstract arguments of `apply`, and raises a `ValueError` for an unsupported network.
    """

    init: Callable[[jax.Array, PyTree], PyTree]
    apply: Callable[..., PyTree]
    initial_carry: Callable[[PyTree, PyTree], PyTree] | None = None
    is_parameter: Callable[[PyTree], PyTree] = lambda params: jax.tree.map(lambda _: True, params)
    check_purity: Callable[..., None] = lambda *_: None


def adapt_network(network: Any) -> Network:
    if isinstance(network, nn.Module):
        return _adapt_linen(network)
    if isinstance(network, tuple | list) and len(network) in (2, 3):
        return Network(*network)
    if _is_equinox(network):
        return _adapt_equinox(lambda key: network, network)

    from flax import nnx  # slow to import, and most runs do not need it

    is_linen_class = isinstance(network, type) and issubclass(network, nn.Module)
    if callable(network) and not isinstance(network, nnx.Module) and not is_linen_class:
        template = _call_factory(network, nnx.Rngs(0))
        if isinstance(template, nnx.Module):
            return _adapt_nnx(network, template)
        if _is_equinox(template):
            return _adapt_equinox(network, template)
    raise ValueError(
        f"network is a {type(network).__name__}. Pass an instance of a Linen module, a pair (init, apply), or a "
        "factory, so that each seed is initialised separately: `lambda rngs: Model(rngs=rngs)` for NNX, and "
        "`lambda key: Model(key=key)` for Equinox."
    )


def _call_factory(factory: Callable, rngs: Any) -> Model:
    """Try NNX's `rngs` and then Equinox's key, because a factory's signature does not tell which it takes."""
    try:
        return factory(rngs)
    except TypeError, ValueError:
        if "equinox" not in sys.modules:
            raise
        return factory(jax.random.key(0))


def _is_equinox(network: object) -> bool:
    return "equinox" in sys.modules and isinstance(network, sys.modules["equinox"].Module)


def _make_mutation_error(hint: str, variable: str = "mutable state") -> ValueError:
    return ValueError(
        f"The network writes {variable}, as BatchNorm and SpectralNorm do to their statistics in training mode, but "
        f"only the optimiser may update a network. Use LayerNorm, normalize_observations=True or a carry, or {hint}."
    )


def _make_randomness_error(hint: str) -> ValueError:
    return ValueError(
        "The network draws random numbers, as Dropout does in training mode, so the gradient would not be that of "
        f"the policy that sampled the actions. Remove the layer, or {hint}."
    )


def _adapt_linen(module: nn.Module) -> Network:
    def apply(variables: PyTree, *args: PyTree, method: str | None = None) -> PyTree:
        try:
            return module.apply(variables, *args, method=method)
        except flax.errors.ModifyScopeVariableError as error:
            raise _make_mutation_error("pass the layer use_running_average=True or update_stats=False") from error
        except flax.errors.InvalidRngError as error:
            raise _make_randomness_error("put it in evaluation mode with deterministic=True") from error

    def is_parameter(variables: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, _: path[0].key == "params", variables)

    if not hasattr(module, "initial_carry"):
        return Network(module.init, apply, None, is_parameter)

    def run_first_step(bound_module: Any, observation: PyTree) -> PyTree:
        return bound_module(bound_module.initial_carry(observation), observation)

    init = functools.partial(module.init, method=run_first_step)
    return Network(init, apply, functools.partial(apply, method="initial_carry"), is_parameter)


def _adapt_nnx(factory: Callable, template: Model) -> Network:
    from flax import nnx

    graph, rng_state = nnx.graphdef(template), nnx.state(template, nnx.RngState)
    template_state = get_nnx_arrays(template)
    variables = nnx.to_flat_state(template_state)
    leaf_variables = [(path, variable) for path, variable in variables for _ in jax.tree.leaves(variable)]

    def create_state(key: jax.Array) -> PyTree:
        # Under tracing, NNX treats an array outside a Variable as a static field, so follow the template's paths.
        model = factory(nnx.Rngs(key))
        flat_state = [(path, functools.reduce(_get_child, path, model)) for path, _ in variables]
        return _unwrap_keys(nnx.from_flat_state(flat_state))

    # `params` holds the parameters and the constants that depend on the seed. The template supplies the rest.
    init_jaxpr = jax.make_jaxpr(lambda key: list(nnx.to_flat_state(create_state(key)).leaves))(make_abstract_key())
    seeded_paths = {
        path
        for index, (path, variable) in enumerate(leaf_variables)
        if not isinstance(variable, nnx.Param) and any(_slice_jaxpr(init_jaxpr, [index]).used_inputs)
    }

    def init(key: jax.Array, observation: PyTree) -> PyTree:
        return nnx.filter_state(create_state(key), nnx.Any(nnx.Param, lambda path, _: path in seeded_paths))

    def build_model(params: PyTree, rng_state: PyTree = rng_state) -> Model:
        state = _rewrap_keys(nnx.merge_state(template_state, params), nnx.state(template, nnx.Not(nnx.RngState)))
        return nnx.merge(graph, rng_state, state, copy=True)

    def is_parameter(params: PyTree) -> PyTree:
        return jax.tree.map(
            lambda variable: jax.tree.map(lambda _: isinstance(variable, nnx.Param), variable),
            params,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )

    def check_purity(_: PyTree, *args: PyTree) -> None:
        def call_model(state: PyTree, rng_state: PyTree, args: tuple) -> tuple[list, list]:
            model = build_model(state, rng_state)
            output = model(*args)
            new_leaves = dict(jax.tree.leaves_with_path(nnx.state(model)))
            return [new_leaves[path] for path, _ in jax.tree.leaves_with_path(state)], _find_arrays(output)

        # The inputs are the state, the RNG state and the arguments. The outputs are the new state and the result.
        jaxpr = jax.make_jaxpr(call_model)(template_state, rng_state, args)
        state_end = len(leaf_variables)
        rng_end = state_end + len(jax.tree.leaves(rng_state))
        hint = "put it in evaluation mode by calling model.eval() in the factory"
        if any(_slice_jaxpr(jaxpr, range(state_end, len(jaxpr.outvars))).used_inputs[state_end:rng_end]):
            raise _make_randomness_error(hint)
        for index, (path, variable) in enumerate(leaf_variables):
            update_jaxpr, used_inputs = _slice_jaxpr(jaxpr, [index])
            if isinstance(variable, nnx.Param):  # WeightNorm overwrites a kernel with a function of the parameters
                is_mutated = any(used_inputs[rng_end:])
            else:  # NNX's transforms write every variable back unchanged
                is_mutated = not (used_inputs[index] and is_copy_only(update_jaxpr))
            if is_mutated and not isinstance(variable, nnx.Intermediate):
                raise _make_mutation_error(hint, f"its variable {'.'.join(map(str, path))}")

    return _adapt_model(init, build_model, template)._replace(is_parameter=is_parameter, check_purity=check_purity)


class _JaxprSlice(NamedTuple):
    jaxpr: Jaxpr
    used_inputs: list[bool]


def _slice_jaxpr(jaxpr: Jaxpr, output_indices: Container[int]) -> _JaxprSlice:
    """The part of `jaxpr` that computes the outputs at `output_indices`."""
    return _JaxprSlice(*jax_internals.dce_jaxpr(jaxpr, [i in output_indices for i in range(len(jaxpr.outvars))]))


def _get_child(node: Any, name: Any) -> Any:
    return getattr(node, name) if isinstance(name, str) and not isinstance(node, Mapping) else node[name]


def get_nnx_arrays(model: Model) -> PyTree:
    """The parameters and constants of an NNX model, without its RNG state."""
    from flax import nnx

    return _unwrap_keys(nnx.state(model, nnx.Not(nnx.RngState)))


def _adapt_equinox(factory: Callable, template: Model) -> Network:
    import equinox as eqx

    arrays, static = eqx.partition(template, eqx.is_array)
    for layer in jax.tree.leaves(template, is_leaf=lambda node: isinstance(node, eqx.nn.Dropout | eqx.nn.StateIndex)):
        if isinstance(layer, eqx.nn.StateIndex):  # every stateful layer has one
            raise _make_mutation_error("remove the layer")
        if isinstance(layer, eqx.nn.Dropout) and layer.p and not layer.inference:
            raise _make_randomness_error("put it in evaluation mode with eqx.nn.inference_mode(model)")

    def init(key: jax.Array, observation: PyTree) -> PyTree:
        # Use the template's structure, because new static fields, such as lambdas, would not compare equal to it.
        leaves = jax.tree.leaves(eqx.filter(factory(key), eqx.is_array))
        return _unwrap_keys(jax.tree.unflatten(jax.tree.structure(arrays), leaves))

    return _adapt_model(init, lambda params: eqx.combine(_rewrap_keys(params, arrays), static), template)


def _adapt_model(init: Callable, build_model: Callable[[PyTree], Model], template: Model) -> Network:
    def initial_carry(params: PyTree, observation: PyTree) -> PyTree:
        return build_model(params).initial_carry(observation)

    is_recurrent = hasattr(template, "initial_carry")
    return Network(init, lambda params, *args: build_model(params)(*args), initial_carry if is_recurrent else None)


def _find_arrays(output: Any) -> list[jax.Array]:
    """The arrays in `output`, including the attributes of a distribution that is not a registered pytree."""
    leaves = jax.tree.leaves(output)
    leaves += jax.tree.leaves([getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, jax.Array)])
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_keys(tree: PyTree) -> PyTree:
    """Replace each PRNG key by its data, because a training state holds only plain arrays."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def _rewrap_keys(tree: PyTree, template: PyTree) -> PyTree:
    """The inverse of `_unwrap_keys`, for the leaves that are PRNG keys in `template`."""

    def rewrap_leaf(leaf: jax.Array, original: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(original)) if _is_key(original) else leaf

    return jax.tree.map(rewrap_leaf, tree, template)
