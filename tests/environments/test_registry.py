"""Environments by name."""

import sys
import tomllib

import pytest
from conftest import TESTS

import reinforce_jax as rj
from reinforce_jax.environments import registry


def test_make_passes_keyword_arguments():
    env, params = rj.make("Catch-bsuite", rows=7, columns=3)
    assert env.observation_space(params).shape == (7, 3)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("pgz/2048", {}, "Unknown suite 'pgz'. Did you mean 'pgx'"),
        ("gymnax/CartPole-v1", {}, "Unknown suite 'gymnax'"),
        ("CartPole-v9", {}, "Did you mean 'CartPole-v1'"),
        ("jumanji/", {}, "Unknown jumanji environment ''"),
        ("Catch-bsuite", {"name": 3}, "does not take env_kwargs {'name': 3}"),
    ],
)
def test_an_invalid_name_is_rejected(name, kwargs, message):
    with pytest.raises(ValueError, match=message):
        rj.make(name, **kwargs)


@pytest.mark.parametrize("suite", sorted(set(registry.list_prefixes()) - {"gymnasium"}))  # Gymnasium is required
def test_a_missing_suite_reports_an_existing_extra(suite, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, registry.import_adapter(suite).PACKAGE, None)
    command = f'pip install "reinforce-jax[{suite}]"' + " && pip install --no-deps craftax" * (suite == "craftax")
    assert command in cli("train", f"{suite}/anything", fails=True)
    assert [line for line in cli("list").splitlines() if f"{suite}/ID" in line][0].endswith(command)
    assert suite in tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_list_shows_the_names_in_a_suite(cli):
    assert "jumanji/Snake-v1" in cli("list", "jumanji").split()
