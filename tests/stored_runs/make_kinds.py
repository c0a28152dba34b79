"""Wrote the runs in `kinds/`. Run it in an empty directory, with version 0.1.0 (a621aa5) and `tests/` on the path."""

import json
import shutil
import tempfile
from pathlib import Path

import jax
import stored_kinds

import reinforce_jax as rj

RUNS = {
    "symbols": {"normalize_observations": False, "network": "mlp"},
    "channels_first": {"network": "cnn", "baseline": "value"},
    "nested_mask": {},
    "box": {"num_seeds": 2},
    "squashed": {"env": "stored_kinds:box", "squash": True},
    "half_open": {},
    "snake": {"env": "jumanji/Snake-v1", "env_kwargs": {"num_rows": 3, "num_cols": 3, "time_limit": 40}},
    "linen": {"env": "stored_kinds:vector", "network": "stored_kinds:linen"},
    "nnx": {"env": "stored_kinds:vector", "network": "stored_kinds:nnx_model", "num_seeds": 2},
    "no_effect": {
        "env": "stored_kinds:vector",
        **{"baseline": "standardize", "group_size": 2, "scale_advantages": False, "whole_episode": True},
        **{"squash": True, "log_std": 0, "max_steps": 9, "sweep": {"value_coef": [1, 2]}},
    },
}
SAVED = {"vector": {}, "box": {}, "symbols": {"network": rj.networks.MLP((2,))}}
references = {}

for name, settings in RUNS.items():
    small = {"env": f"stored_kinds:{name}", "hidden": [2], "num_updates": 4, "episodes_per_update": 4}
    run = rj.train(rj.Config(**small | {"learning_rate": 0.1} | settings), name)
    last = {"seed": run.config.num_seeds - 1, **{key: values[-1] for key, values in run.config.sweep.items()}}
    with tempfile.TemporaryDirectory() as temporary_directory:
        resumed = rj.resume(shutil.copytree(name, f"{temporary_directory}/run"), 6)
    references[name] = {
        "label": last,
        "stored": stored_kinds.compute_policy_outputs(*run.select(**last)),
        "resumed": stored_kinds.compute_policy_outputs(*resumed.select(**last)),
    }
    Path(name, ".lock").unlink(missing_ok=True)

for name, settings in SAVED.items():
    agent = rj.reinforce(*getattr(stored_kinds, name)(), **settings)
    state = agent.train(agent.init(jax.random.key(0)), 4)[0]
    rj.save(f"saved_{name}", state)
    references[f"saved_{name}"] = {"stored": stored_kinds.compute_policy_outputs(agent, state)}

Path("references.json").write_text(json.dumps(references) + "\n")
