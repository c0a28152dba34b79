"""Sweeps of several programs, step budgets, evaluations, best policies and warm starts."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from assertions import assert_close, assert_same
from conftest import TESTS
from helpers import read_metrics, snapshot_directory
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.experiment.config.presets import resolve_config
from reinforce_jax.experiment.reports.plots import plot_learning_curves
from reinforce_jax.experiment.storage.run_directory import format_config
from reinforce_jax.experiment.study import Study
from reinforce_jax.experiment.sweeps import has_values
from reinforce_jax.experiment.warm_start import load_warm_start_arrays

BUDGET = 300
PLAIN = rj.preset(
    "toy_environments:make_counting_env",
    num_seeds=2,
    episodes_per_update=8,
    hidden=[4],
    total_steps=BUDGET,
    eval_episodes=16,
    track={"paid": "sum", "counts": "sum"},
    sweep={"learning_rate": [0.0, 0.2]},
)
# The traced setting comes first, so that the two programs' runs alternate.
STUDY = PLAIN.replace(eval_every=2, sweep={"baseline": ["leave_one_out", "value"]})


def read_evaluations(directory):
    return [json.loads(line) for line in (directory / "evaluations.jsonl").read_text().splitlines()]


def filter_rows(rows, label):
    return [row for row in rows if has_values(row, label)]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return rj.train(STUDY, tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return rj.train(PLAIN, tmp_path_factory.mktemp("plain"))


def test_neither_evaluations_nor_other_programs_change_a_run(study, plain):
    assert len(study.study.batches) == 2
    assert_same(study.states[0], plain.states)
    rows = filter_rows(read_metrics(study.directory), {"baseline": "leave_one_out"})
    assert [{name: row[name] for name in row if name != "baseline"} for row in rows] == read_metrics(plain.directory)


def test_each_run_stops_after_the_update_that_reaches_its_budget(study):
    rows, last_updates = read_metrics(study.directory), []
    for label, step_count in zip(study.labels, study.env_steps, strict=True):
        *_, before, last = filter_rows(rows, label)
        assert before["env_steps"] < BUDGET <= last["env_steps"] == step_count == study.select(**label)[1].env_steps
        evaluated = [(row["update"], row["env_steps"]) for row in filter_rows(read_evaluations(study.directory), label)]
        assert evaluated == [(row["update"], row["env_steps"]) for row in filter_rows(rows, label)[1::2]]
        last_updates.append(last["update"])
    assert len(set(last_updates)) > 1
    order = [(row["update"], study.index(**{name: row[name] for name in study.labels[0]})) for row in rows]
    assert order == sorted(order)


@pytest.mark.slow
def test_under_a_budget_the_schedules_run_over_steps():
    config = rj.preset(
        "toy_environments:make_bandit", optimizer="sgd", learning_rate=0.5, final_rate_fraction=0, total_steps=128
    )
    agent = config.replace(baseline="value", value_learning_rate=0.25).agent()
    states, norms = [agent.init(KEY)], []
    for _ in range(4):  # of 32 steps each
        state, metrics = agent.update(states[-1])
        states.append(state)
        norms.append(metrics.grad_norm)

    def compute_distance(old, new):
        return np.sqrt(sum(np.sum((a - b) ** 2) for a, b in zip(*map(jax.tree.leaves, (old, new)), strict=True)))

    steps = [
        np.hypot(
            compute_distance(old.params, new.params) / 0.5, compute_distance(old.value_params, new.value_params) / 0.25
        )
        for old, new in zip(states, states[1:], strict=False)
    ]
    assert np.divide(steps, norms) == pytest.approx([1, 0.75, 0.5, 0.25], rel=1e-3)


def test_a_budget_replaces_the_presets_updates_but_not_the_users():
    assert rj.preset("CartPole-v1", total_steps=10**9).num_updates == rj.Config(total_steps=1).num_updates == 2**31 - 1
    assert rj.preset("CartPole-v1", total_steps=10**9, num_updates=100).num_updates == 100


@pytest.mark.slow
def test_tracked_entries_reach_both_logs_and_eval(cli, study):
    report = json.loads(cli("eval", study.directory, "--json"))
    for row in [*read_metrics(study.directory), *read_evaluations(study.directory), report, *report["sweep"]]:
        paid, length = (
            row.get("episode_return", row.get("mean_return")),
            row.get("episode_length", row.get("mean_length")),
        )
        assert [row["info.paid"], *row["info.counts.actions"]] == pytest.approx([paid, length - paid, paid], abs=1e-5)
    assert len(plot_learning_curves([study.directory], "info.counts.actions", evaluations=True).axes[0].lines) == 4
    # Untrained, an episode continues with probability 0.7.
    untrained = study.evaluate(2000)["sweep"][0]
    assert untrained["truncated"] == pytest.approx(0.7**6, abs=0.02)


def test_the_table_ranks_the_points(cli, study):
    parts = sorted(study.evaluate()["sweep"], key=lambda part: -part["mean_return"])
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")] for line in cli("eval", study.directory).splitlines()[1:]
    )
    table_rows = [dict(zip(header, row, strict=True)) for row in rows]
    assert [(row["rank"], row["learning_rate"]) for row in table_rows[:3:2]] == [("1", "0.2"), ("3", "0.0")]
    for row, part in zip(table_rows, parts, strict=True):
        assert json.loads(row["95% interval"]) == pytest.approx(part["interval"], rel=1e-4)


def test_the_best_policy_is_the_one_that_scored_highest_and_is_evaluated_again(cli, study, tmp_path):
    best, evaluations = rj.load_run(study.directory, best=True), read_evaluations(study.directory)
    chosen = [
        max(reversed(filter_rows(evaluations, label)), key=lambda row: row["mean_return"]) for label in study.labels
    ]
    report = json.loads(cli("eval", study.directory, "--best", "--json"))
    assert report["seed_updates"] == [row["update"] for row in chosen] != study.evaluate()["seed_updates"]
    assert report["seed_returns"] != [row["mean_return"] for row in chosen]
    frozen = [row["mean_return"] for row in filter_rows(evaluations, study.labels[0])]  # its learning rate is 0
    assert len(set(frozen)) > 2
    label, update = study.labels[5], chosen[5]["update"]
    agent, state = best.select(**label)
    assert_close(state, agent.train(agent.init(jax.random.key(label["seed"])), update)[0], 1e-3)
    where = ("--seed", 1, "--where", "learning_rate=0.2", "baseline=leave_one_out", "--out", tmp_path / "policy")
    assert f"update {update};" in cli("export", study.directory, "--best", *where)


@pytest.mark.slow
def test_best_needs_evaluations(cli, plain, tmp_path):
    with pytest.warns(UserWarning, match="ends before its first evaluation"):
        rj.train(PLAIN.replace(eval_every=2, num_updates=1), tmp_path)
    assert "has made no evaluations" in cli("eval", tmp_path, "--best", fails=True)
    for command in ("eval", "render", "export"):
        assert "has made no evaluations" in cli(command, plain.directory, "--best", fails=True)


@pytest.mark.slow
def test_a_run_stops_at_the_first_evaluation_that_reaches_the_target(study, tmp_path):
    run = rj.train(PLAIN.replace(eval_every=2, target_return=3), tmp_path)
    for label in run.labels:
        unstopped = filter_rows(read_evaluations(study.directory), label | {"baseline": "leave_one_out"})
        reached = [row["update"] for row in unstopped if row["mean_return"] >= 3]
        assert bool(reached) == (label["learning_rate"] > 0)
        state = run.select(**label)[1]
        assert state.update == reached[0] if reached else state.env_steps >= BUDGET
    before = snapshot_directory(tmp_path)
    assert rj.resume(tmp_path).steps_played == 0 and snapshot_directory(tmp_path) == before


@pytest.mark.slow
def test_a_policy_is_evaluated_in_a_changed_environment(cli, study):
    default_report, doubled = (
        json.loads(cli("eval", study.directory, "--json", *flags)) for flags in ([], ["--env-params", "scale=2"])
    )
    assert doubled["seed_returns"] == [2 * mean for mean in default_report["seed_returns"]]
    message = cli("eval", study.directory, "--env-kwargs", "features=3", fails=True)
    assert "Dense_0.kernel is float32[4, 2, 4], expected float32[4, 3, 4]" in message


@pytest.mark.slow
def test_a_run_starts_from_the_weights_of_another(study, tmp_path):
    def get_trainable(state):
        return state.params, state.observation_stats

    source = shutil.copytree(study.directory, tmp_path / "source")
    config = PLAIN.replace(seed=1, learning_rate=0.2, baseline="value", init_from=str(source))
    rj.train(config, tmp_path / "tuned", callback=lambda *_: True)
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "tuned/checkpoints/1")
    start = rj.load_run(tmp_path / "tuned")
    assert start.states.update.tolist() == start.env_steps.tolist() == [0, 0]
    source_state = study.select(seed=1, learning_rate=0.2, baseline="value")[1]
    assert_same(get_trainable(start.select(seed=1)[1]), get_trainable(source_state))

    rj.save(tmp_path / "saved", source_state)
    rj.train(config.replace(init_from=str(tmp_path / "saved")), tmp_path / "again", callback=lambda *_: True)
    assert filter_rows(read_metrics(tmp_path / "again"), {"seed": 1}) == filter_rows(
        read_metrics(tmp_path / "tuned"), {"seed": 1}
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": [5]}, r"Dense_0.bias is float32\[4\], expected float32\[5\]"),
        ({"normalize_observations": False}, "observation_stats.*, expected absent"),
        ({"activation": "relu"}, "trained with activation 'tanh'"),
        ({"learning_rate": 0.1}, "no finite run with learning_rate 0.1"),
    ],
)
def test_weights_that_do_not_fit_are_rejected(plain, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        rj.train(PLAIN.replace(init_from=str(plain.directory), **settings), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_value_head_is_dropped_or_reinitialized(plain):
    (arrays,) = load_warm_start_arrays(
        Study.from_config(PLAIN.replace(init_from=str(plain.directory), baseline="value_head"))
    )
    assert_same(arrays["params.params.action_0.kernel"], plain.states.params["params"]["action_0"]["kernel"])


def test_a_box_is_squashed_or_clipped_as_its_weights_were_trained_to():
    def load_arrays(kind, env, **settings):
        config = rj.Config(f"stored_kinds:{env}", hidden=[2], init_from=str(TESTS / "stored_runs" / kind), **settings)
        return load_warm_start_arrays(Study.from_config(config))[0]

    assert load_arrays("kinds/box", "box")["params.squashed.action_0"] == 0
    assert load_arrays("kinds/squashed", "box")["params.squashed.action_0"] == 1
    assert "params.squashed.action_0" not in load_arrays("format_2", "box", squash=True)
    assert load_arrays("kinds/nested_mask", "nested_mask", action_mask="")  # it has squash = false, and no box
    for kind, squash in [("kinds/box", True), ("format_2", False)]:
        with pytest.raises(ValueError, match=f"trained with squash {not squash}"):
            load_arrays(kind, "box", network_kwargs={"squash": squash})


@pytest.mark.slow
def test_hooks_can_be_named_and_swept(cli):
    command = "train toy_environments:make_bandit --num-updates 40 --learning-rate 0.1 --hidden 2 --out run"
    command += " --reward toy_environments:negate_reward"
    cli(*command.split(), "--sweep", 'loss=["","toy_environments:negate_loss"]')
    assert {row["sweep.loss"]: round(row["episode_return"]) for row in read_metrics("run")} == {
        "": 0,
        "toy_environments:negate_loss": 1,
    }


def test_only_what_cannot_be_traced_becomes_a_program():
    sweep = {
        "env_params": {"gravity": [5, 20], "max_steps_in_episode": [9, 10]},
        "gamma": [0.5, 1],
        "hidden": [2, [2, 2]],
    }
    study = Study.from_config(rj.preset("CartPole-v1", sweep=sweep))
    static_values = [
        (batch.env_params.max_steps_in_episode, batch.config.hidden, batch.size) for batch in study.batches
    ]
    assert static_values == [(9, (2,), 4), (9, (2, 2), 4), (10, (2,), 4), (10, (2, 2), 4)]


def test_each_swept_algorithm_is_its_preset_under_the_users_settings(tmp_path):
    names, overrides = ["default", "vanilla", "per-step-baseline"], {"gamma": 0.99, "total_steps": 50}
    config = rj.preset("CartPole-v1", hidden=[7]).replace(sweep={"algorithm": names}, **overrides)
    (tmp_path / "stored.toml").write_text(format_config(config))
    for candidate in (config, resolve_config({}, tmp_path / "stored.toml")):
        for name in names:
            assert candidate.select_point({"algorithm": name}) == rj.preset(
                "CartPole-v1", name, hidden=[7], **overrides
            )
    (tmp_path / "edited.toml").write_text(format_config(config).replace('"vanilla",', '"standardized",'))
    assert (
        resolve_config({}, tmp_path / "edited.toml").select_point({"algorithm": "standardized"}).baseline
        == "standardize"
    )
    envs = resolve_config({"sweep": {"env": ["Acrobot-v1", "Pendulum-v1"]}, "num_seeds": 3}, None)
    assert envs.select_point({"env": "Pendulum-v1"}) == rj.preset("Pendulum-v1", num_seeds=3)
    direct = dataclasses.replace(rj.Config(env="CartPole-v1"), sweep={"algorithm": names})
    assert all(direct.select_point({"algorithm": name}) == rj.preset("CartPole-v1", name) for name in names)


def test_log_std_is_rejected_where_init_from_would_replace_it():
    def load_arrays(**settings):
        source = str(TESTS / "stored_runs/kinds/box")
        return load_warm_start_arrays(
            Study.from_config(rj.Config("stored_kinds:box", hidden=[2], init_from=source, **settings))
        )

    for settings in ({"sweep": {"log_std": [-3, 1]}}, {"log_std": 1}, {"network_kwargs": {"log_std": 1}}):
        with pytest.raises(ValueError, match="log_std = .* would have no effect"):
            load_arrays(**settings)


@pytest.mark.parametrize("target_return", [None, 1.0])
@pytest.mark.slow
def test_scores_stay_comparable_when_eval_greedy_is_edited(tmp_path, target_return):
    """The greedy return is 1 from the first update on, while the sampled return only approaches 1."""
    settings = {"hidden": [], "eval_every": 1, "eval_episodes": 400, "learning_rate": 0.1, "num_updates": 1}
    config = rj.preset("toy_environments:make_bandit", eval_greedy=True, target_return=target_return, **settings)
    assert rj.train(config, tmp_path).best_returns == [1]
    path = tmp_path / "config.toml"
    path.write_text(path.read_text().replace("eval_greedy = true", "eval_greedy = false"))
    resumed = rj.resume(tmp_path, 8)
    if target_return:  # the run has stopped permanently
        assert (resumed.update, resumed.best_returns) == (1, [1])
    else:
        highest = max(reversed(read_evaluations(tmp_path)[1:]), key=lambda row: row["mean_return"])
        best = rj.load_run(tmp_path, best=True)
        assert (best.states.update, best.best_returns) == ([highest["update"]], [highest["mean_return"]])
