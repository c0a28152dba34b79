"""Writes `format_N/`, a study with best policies. Run it in an empty directory, with `tests/` on the path."""

import json
import shutil
import tempfile
from pathlib import Path

import stored_kinds

import reinforce_jax as rj
from reinforce_jax.experiment.storage.checkpoint_format import FORMAT

DIRECTORY = Path(f"format_{FORMAT}")
SETTINGS = {"hidden": [2], "num_seeds": 2, "num_updates": 4, "episodes_per_update": 4, "learning_rate": 0.1}
STUDY = {"eval_every": 1, "eval_episodes": 2, "sweep": {"baseline": ["leave_one_out", "value"]}}
LABEL = {"seed": 0, "baseline": "value"}

runs = {"stored": rj.train(rj.Config("stored_kinds:box", **SETTINGS, **STUDY), DIRECTORY)}
runs["best"] = rj.load_run(DIRECTORY, best=True)
with tempfile.TemporaryDirectory() as temporary_directory:
    runs["resumed"] = rj.resume(shutil.copytree(DIRECTORY, f"{temporary_directory}/run"), 6)
references = {name: stored_kinds.compute_policy_outputs(*run.select(**LABEL)) for name, run in runs.items()}
(DIRECTORY / "references.json").write_text(json.dumps(references | {"label": LABEL}) + "\n")
(DIRECTORY / ".lock").unlink(missing_ok=True)
