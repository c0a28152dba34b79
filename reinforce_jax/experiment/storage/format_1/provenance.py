"""Checkpoints of format 1 record no settings, but their PRNG keys identify the seeds, and the log the swept values."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.sweeps import format_label, list_run_labels
from reinforce_jax.utils.prng import derive_threefry_key


def find_config_differences(config: Config, keys: np.ndarray, update: int, rows: Iterable[dict[str, Any]]) -> list[str]:
    """How `config` contradicts the `keys` of a checkpoint at `update`, or the `rows` of `metrics.jsonl`."""
    labels = list_run_labels(config)
    if len(keys) != len(labels):
        return [f"num_seeds and sweep make {len(labels)} runs, but there were {len(keys)}"]
    seeds = np.array([label["seed"] for label in labels], np.uint32)
    if not np.array_equal(jax.vmap(_derive_state_key)(seeds), keys):
        return [f"the stored keys do not come from seed {config.seed} and num_seeds {config.num_seeds}"]
    for label, row in zip(labels, rows, strict=False):
        if row.get("skipped") or row["update"] > update:
            break  # later rows are not aligned with the runs
        logged_label = dict(list(row.items())[: list(row).index("update")])
        if logged_label != label:
            return [f"sweep gives a run {format_label(label)}, but it had {format_label(logged_label)}"]
    return []


def _derive_state_key(seed: jax.typing.ArrayLike) -> jax.Array:
    return jax.random.key_data(jax.random.split(derive_threefry_key(jax.random.key(seed)))[1])
