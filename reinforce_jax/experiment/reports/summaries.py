"""The evaluations of a study's runs, summarised for each sweep point."""

from typing import Any, NamedTuple

import numpy as np

from reinforce_jax.agents.evaluator import Evaluation, EvaluationOptions
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.reports.logs import array_to_json, get_episode_columns
from reinforce_jax.experiment.reports.statistics import summarize_returns
from reinforce_jax.experiment.sweeps import Label, label_to_json, list_points, list_run_labels


class RunEvaluation(NamedTuple):
    options: EvaluationOptions
    result: Evaluation
    update: int
    env_steps: int


def summarize_study(
    config: Config, evaluations: list[RunEvaluation], failures: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    labels, failures = list_run_labels(config), dict(failures)
    for index, evaluation in enumerate(evaluations):
        if not np.isfinite(np.asarray(evaluation.result.returns)).all():
            failure = {**label_to_json(labels[index]), "update": evaluation.update, "cause": "return in evaluation"}
            failures.setdefault(index, failure)

    def summarize_range(indices: range) -> dict[str, Any]:
        option_values = zip(*(evaluations[index].options for index in indices), strict=True)
        fields = zip(("episodes", "greedy", "best_of", "multistart"), option_values, strict=True)
        shared = {name: values[0] if len(set(values)) == 1 else None for name, values in fields}
        runs = [(labels[index], evaluations[index]) for index in indices if index not in failures]
        return shared | _summarize_runs(runs)

    report = summarize_range(range(len(labels))) | {"failed": list(failures.values())}
    if config.sweep:
        seeds = config.num_seeds
        report["sweep"] = point_reports = [
            {"settings": label_to_json(point), **summarize_range(range(index * seeds, (index + 1) * seeds))}
            for index, point in enumerate(list_points(config))
        ]
        _add_ranks(point_reports)
    return report


def _summarize_runs(runs: list[tuple[Label, RunEvaluation]]) -> dict[str, Any]:
    returns = [np.asarray(evaluation.result.returns, np.float64) for _, evaluation in runs]
    if len(runs) > 1:  # only their means count, and their numbers of episodes may differ
        returns = [run_returns.mean(keepdims=True) for run_returns in returns]
    summary = summarize_returns(np.array(returns)) | {
        "seeds": [label["seed"] for label, _ in runs],
        "seed_updates": [evaluation.update for _, evaluation in runs],
        "seed_steps": [evaluation.env_steps for _, evaluation in runs],
    }
    columns = [get_episode_columns(evaluation.result) for _, evaluation in runs]
    for name in columns[0] if runs else ():
        means = [table[name].mean(0, dtype=np.float64) for table in columns if name in table]
        if name not in summary and len(means) == len(runs) and len({mean.shape for mean in means}) == 1:
            summary[name] = array_to_json(np.mean(means, 0))
    return summary


def _add_ranks(reports: list[dict[str, Any]]) -> None:
    """Rank 1 is the highest mean in an environment. Ties share a rank."""
    results = [(report["settings"].get("env"), report["mean_return"]) for report in reports]
    for report, (env, mean) in zip(reports, results, strict=True):
        means = [other_mean for other_env, other_mean in results if other_env == env and other_mean is not None]
        report["rank"] = None if mean is None else 1 + sum(other_mean > mean for other_mean in means)
