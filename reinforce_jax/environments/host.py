"""The interface of host environments, which run in Python outside compiled code."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from reinforce_jax.core.spaces import get_jax_dtype
from reinforce_jax.environments.bound_environment import BoundEnvironment
from reinforce_jax.environments.host_info import InfoEntry, InfoShapes, build_info_template, select_tracked_entries
from reinforce_jax.environments.types import EnvParams, Observation, SpaceTree
from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.tree_paths import format_path

_ERROR_ATTRIBUTE = "raised_by_environment"


class PoolStep(NamedTuple):
    """The result of stepping R environment slots."""

    rewards: np.ndarray  # [R]
    terminated: np.ndarray  # [R]
    truncated: np.ndarray  # [R]
    info: list[np.ndarray]  # float32 [R, ...] for each requested entry


class Pool(abc.ABC):
    """`num_slots` instances of an environment, one per slot."""

    def __init__(self, env: HostEnv, num_slots: int) -> None:
        leaves = jax.tree.leaves_with_path(env.observation_shapes)
        # The latest observation of every slot: `[num_slots, ...]` for each leaf.
        self.observations = [np.zeros((num_slots, *leaf.shape), leaf.dtype) for _, leaf in leaves]
        self._leaf_paths = [path for path, _ in leaves]
        self._leaf_labels = list(map(describe_observation_leaf, self._leaf_paths))
        self._action_structure: Any = jax.tree.structure(env.action_space())

    def store_observations(self, slots: np.ndarray, leaves: Sequence[Any]) -> None:
        """Store `[R, ...]` for each leaf. The checks prevent silent broadcasting and integer overflow."""
        for label, buffer, values in zip(self._leaf_labels, self.observations, leaves, strict=True):
            shape = buffer.shape[1:]
            try:
                batch = np.asarray(values)
            except ValueError as error:
                raise ValueError(f"{label} varies in shape. Return its declared shape, {list(shape)}.") from error
            if batch.shape[1:] != shape and not batch[0].size == buffer[0].size == 1:
                raise ValueError(
                    f"{label} has shape {list(batch.shape[1:])}. Return its declared shape, {list(shape)}."
                )
            buffer[slots] = convert_value(label, batch, buffer.dtype).reshape(len(slots), *shape)

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int], step_seeds: Sequence[int] | None = None) -> None:
        """Reset the first `len(seeds)` slots. `step_seeds` reseed their generators after the reset."""

    @abc.abstractmethod
    def step(self, slots: np.ndarray, actions: list[np.ndarray], entries: Sequence[InfoEntry] = ()) -> PoolStep:
        """Step only the R environments in `slots`, with actions `[R, ...]` for each leaf."""

    @abc.abstractmethod
    def render_frame(self) -> np.ndarray:
        """Render the first slot as an image `[H, W, 3]`."""

    @abc.abstractmethod
    def close(self) -> None: ...


class HostEnv(abc.ABC):
    """An environment's spaces, and a factory for pools of its instances."""

    frames_per_second = 20.0

    def __init__(self, action_space: SpaceTree, observation_space: SpaceTree, max_pool_size: int) -> None:
        self._action_space, self.max_pool_size = action_space, max_pool_size
        self._observation_space = jax.tree.map(
            lambda space: dataclasses.replace(space, dtype=get_jax_dtype(space)), observation_space
        )
        self._idle_pools: dict[tuple[int, int], Pool] = {}

    @property
    def observation_shapes(self) -> Observation:
        return jax.tree.map(lambda space: jax.ShapeDtypeStruct(space.shape, space.dtype), self._observation_space)

    def action_space(self, params: EnvParams = None) -> SpaceTree:
        return self._action_space

    def observation_space(self, params: EnvParams = None) -> SpaceTree:
        return self._observation_space

    @abc.abstractmethod
    def make_pool(self, num_slots: int, max_steps: int, renders: bool = False) -> Pool: ...

    @abc.abstractmethod
    def find_info_shapes(self, max_steps: int) -> InfoShapes:
        """Return the shapes of the entries that `info` is known to have."""

    @abc.abstractmethod
    def check_time_limit(self, max_steps: int) -> None:
        """Raise if the environment would end episodes before `max_steps`."""

    def check_groups(self) -> None:  # noqa: B027
        """Raise if episodes that share an initial state would also share their later randomness."""

    @contextlib.contextmanager
    def acquire_pool(self, num_slots: int, max_steps: int) -> Iterator[Pool]:
        """Provide a pool, which is cached for the next call unless an exception occurs."""
        pool = self._idle_pools.pop((num_slots, max_steps), None) or self.make_pool(num_slots, max_steps)
        try:
            yield pool
        except BaseException:
            with contextlib.suppress(Exception):  # so that the original exception propagates
                pool.close()
            raise
        self._idle_pools[num_slots, max_steps] = pool

    def close(self) -> None:
        """Close all environment instances. A later rollout creates new ones."""
        while self._idle_pools:
            _, pool = self._idle_pools.popitem()
            pool.close()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BoundHostEnvironment(BoundEnvironment):
    """The shapes and spaces of a `HostEnv`. Its reset and step functions raise, because it cannot be traced."""

    env: HostEnv
    env_limit: int  # in environment steps, whereas `max_steps` counts actions
    tracked_entries: Sequence[InfoEntry]


def bind_host_environment(
    env: HostEnv, limit: int, action_repeat: int, track: Mapping[str, str], full_info: bool
) -> BoundHostEnvironment:
    env.check_time_limit(limit)
    info_shapes = env.find_info_shapes(limit) if track or full_info else {}  # this may run trial episodes
    modes, entries = select_tracked_entries(info_shapes, track)
    return BoundHostEnvironment(
        sample_initial_state=reject_tracing,
        reset_to_state=_reject_initial_states,
        step=reject_tracing,
        max_steps=-(-limit // action_repeat),
        action_space=env.action_space(),
        observation_spaces=tuple(jax.tree.leaves(env.observation_space())),
        track=modes,
        initial_state=(env.observation_shapes, None),
        observation=env.observation_shapes,
        state=None,
        info=build_info_template(info_shapes),
        tracked={entry.name: entry.template for entry in entries if entry.name in modes},
        tracked_entries=entries,
        env=env,
        env_limit=limit,
        action_repeat=action_repeat,
    )


def get_subtree(tree: Any, path: tuple) -> Any:
    """Return the subtree at a `jax.tree` key path, or None. Any mapping or sequence type is accepted."""
    for key in path:
        if tree is not None:
            tree = tree.get(key.key) if isinstance(key, jax.tree_util.DictKey) else tree[key.idx]
    return tree


def describe_observation_leaf(path: tuple) -> str:
    return f"The environment's observation.{format_path(path)}".rstrip(".")


def add_action_mask(observation: Observation, mask: Any) -> dict[str, Any]:
    """Add the entry "action_mask" to an observation or its space."""
    return {**(observation if isinstance(observation, Mapping) else {"observation": observation}), "action_mask": mask}


def _reject_initial_states(*_: Any) -> NoReturn:
    raise ValueError(
        "starts requires an environment whose state is a pytree of arrays, but this one stores its state in a Python "
        "object. Omit starts, and derive the initial state from the seed in the environment's reset."
    )


def reject_tracing(*_: Any) -> NoReturn:
    raise ValueError(
        "A Gymnasium environment runs in Python, but this call would step it inside compiled code. "
        "Call an agent's train, evaluate and play outside jit and vmap, or use an environment written in JAX."
    )


@contextlib.contextmanager
def mark_environment_errors() -> Iterator[None]:
    """Mark exceptions from the environment's code, so that the command line prints a traceback, not a usage error."""
    try:
        yield
    except Exception as error:
        vars(error)[_ERROR_ATTRIBUTE] = True
        raise


def is_environment_error(error: BaseException) -> bool:
    return _ERROR_ATTRIBUTE in vars(error)
