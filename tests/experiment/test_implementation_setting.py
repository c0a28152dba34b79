"""The setting `implementation`, on a machine without Triton."""

import shutil

import jax
import pytest
from conftest import TESTS, cpu_only

import reinforce_jax as rj
from reinforce_jax.cli import commands
from reinforce_jax.estimation.triton import backend
from reinforce_jax.experiment.config.presets import resolve_config
from reinforce_jax.experiment.study import Study

pytestmark = cpu_only


@pytest.fixture(autouse=True)
def disable_triton(monkeypatch):
    """Otherwise its interpreter would run the kernels on the CPU, very slowly."""

    def reject_program(*_):
        raise backend.UnsupportedProgramError("Triton is not installed")

    monkeypatch.setattr(backend, "select_triton_backend", reject_program)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--implementation triton", "cannot run this"),
        ("--sweep implementation=xla,triton", "With implementation triton: "),
        ("--implementation triton --algorithm per-step", "per-step loops have no implementation"),
        ("--implementation trition", "Did you mean 'triton'"),
    ],
)
def test_an_implementation_that_cannot_run_is_rejected_before_anything_is_written(cli, tmp_path, flags, message):
    assert message in cli("train", "CartPole-v1", "--num-updates", 1, *flags.split(), fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_set_to_triton_opens_anywhere_and_resumes_on_xla(cli, tmp_path, monkeypatch):
    directory = shutil.copytree(TESTS / "stored_runs/format_1", tmp_path / "run")
    path, stored = directory / "config.toml", rj.load_run(directory)
    path.write_text('implementation = "triton"\n' + path.read_text())
    assert rj.load_run(directory).evaluate() == stored.evaluate()
    assert "cannot run this" in cli("resume", directory, fails=True)
    assert "\nImplementation: xla\n" in cli("resume", directory, "--implementation", "xla")
    changed = rj.load_run(directory)
    assert changed.config == resolve_config({}, path) == stored.config.replace(implementation="xla")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert commands._describe_implementations(changed) == 'xla (implementation="xla" was requested)'


def test_a_stored_sweep_over_implementations_has_a_program_for_each():
    config = rj.Config("toy_environments:make_bandit", sweep={"implementation": ["xla", "triton"]})
    assert [batch.config.implementation for batch in Study.from_config(config, for_training=False).batches] == [
        "xla",
        None,
    ]
