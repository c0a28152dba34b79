"""The implementation of each command."""

import json
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from reinforce_jax.cli.arguments import get_distributed_arguments, get_setting_overrides, parse_assignments
from reinforce_jax.cli.progress import open_progress_bar
from reinforce_jax.cli.solve_command import solve_files
from reinforce_jax.cli.tables import format_report
from reinforce_jax.environments import registry
from reinforce_jax.experiment import training
from reinforce_jax.experiment.config import preset_tables, presets
from reinforce_jax.experiment.experiment import Experiment, load_run
from reinforce_jax.experiment.rendering import video
from reinforce_jax.experiment.reports.export import export_policy
from reinforce_jax.experiment.reports.plots import plot_learning_curves, write_figure
from reinforce_jax.experiment.runtime import configure
from reinforce_jax.experiment.storage.checkpoint_format import write_atomically
from reinforce_jax.experiment.storage.run_directory import DEFAULT_OUTPUTS
from reinforce_jax.experiment.sweeps import format_label
from reinforce_jax.routing import Solver
from reinforce_jax.utils.validation import check_count

# A file's suffix must name its format. That also keeps --out from replacing a config, a log or a source file.
_SUFFIXES = {
    "plot": (".png", ".pdf", ".svg", ".eps", ".ps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"),
    "render": (".gif",),
    "export": (".jaxexport", ".bin"),
}


def run_train(arguments: Namespace) -> int:
    _configure_process(arguments)
    config = presets.resolve_config(get_setting_overrides(arguments), arguments.config)
    with open_progress_bar() as callback:
        run = training.train(config, arguments.out, callback=callback, will_evaluate=True)
    return _print_training_report(run)


def run_resume(arguments: Namespace) -> int:
    _configure_process(arguments)
    with open_progress_bar() as callback:
        run = training.resume(
            arguments.directory, arguments.num_updates, callback=callback, implementation=arguments.implementation
        )
    return _print_training_report(run)


def run_eval(arguments: Namespace) -> int:
    report = _load_experiment(arguments).evaluate(
        arguments.episodes, arguments.greedy, arguments.best_of, arguments.multistart
    )
    print(json.dumps(report) if arguments.json else format_report(report))
    return int(report["mean_return"] is None)


def run_plot(arguments: Namespace) -> None:
    figure = plot_learning_curves(arguments.directories, arguments.metric, arguments.x, arguments.evaluations)
    path = _prepare_output_path(arguments, arguments.directories[0])
    write_figure(figure, path)
    print(path)


def run_render(arguments: Namespace) -> None:
    run, path = _load_experiment(arguments), _prepare_output_path(arguments, arguments.directory)
    greedy = run.config_of(**_get_label(arguments)).eval_greedy if arguments.greedy is None else arguments.greedy
    steps, total_reward = video.render_episode(
        run, path, _get_label(arguments), episode=arguments.episode, greedy=greedy, max_frames=arguments.max_frames
    )
    print(f"{path}: {steps} steps, return {total_reward:.5g}")


def run_export(arguments: Namespace) -> None:
    run, path, label = (
        _load_experiment(arguments),
        _prepare_output_path(arguments, arguments.directory),
        _get_label(arguments),
    )
    agent, state = run.select(**label)
    exported = export_policy(agent, state, greedy=arguments.greedy)
    write_atomically(path, bytes(exported.serialize()))
    inputs = ", ".join(
        str(shape).replace("'", "") for shape in jax.tree.unflatten(exported.in_tree, map(str, exported.in_avals))[0]
    )
    print(f"{path}: {format_label(run.labels[run.index(**label)])}, update {state.update}; call({inputs})")
    print(f"Written by JAX {jax.__version__}. A JAX up to 6 months newer or 3 weeks older can load it.")
    if (repeat := run.config_of(**label).action_repeat) > 1:
        print(f"It was trained to repeat each action for {repeat} steps.")


def run_solve(arguments: Namespace) -> int:
    configure()
    trained = load_run(arguments.directory, best=arguments.best).select(**_get_label(arguments))
    return solve_files(Solver(trained, seconds=arguments.seconds, starts=arguments.starts), arguments)


def run_list(arguments: Namespace) -> None:
    if arguments.suite:
        print(*(f"{arguments.suite}/{name}" for name in registry.list_environments(arguments.suite)), sep="\n")
        return
    tuned, gymnax_names = preset_tables.load_preset_tables()["environments"], registry.list_environments("gymnax")
    print("Algorithms:", *preset_tables.list_algorithms(), sep="\n  ")
    names = [*gymnax_names, *(name for name in tuned if name not in gymnax_names)]
    marked_names = [name + " *" * ("num_updates" in tuned.get(name, {})) for name in names]
    print("Environments (* has tuned settings):", *marked_names, "module:factory, for a custom environment", sep="\n  ")
    print("Suites (`list SUITE` shows one's environments):")
    for suite in registry.list_prefixes():
        missing = "" if registry.is_installed(suite) else f"needs: {registry.get_install_command(suite)}"
        print(f"  {suite + '/ID':<15}{missing}".rstrip())


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "train": run_train,
    "resume": run_resume,
    "eval": run_eval,
    "plot": run_plot,
    "render": run_render,
    "export": run_export,
    "solve": run_solve,
    "list": run_list,
}


def _configure_process(arguments: Namespace) -> None:
    if arguments.cpu_devices is not None:
        check_count("--cpu-devices", arguments.cpu_devices)
    if arguments.distributed and arguments.coordinator is None and "SLURM_JOB_ID" not in os.environ:
        raise ValueError(
            "--distributed found no Slurm job. Use srun, or pass --coordinator, --num-processes and --process-id."
        )
    configure(cpu_devices=arguments.cpu_devices, distributed=get_distributed_arguments(arguments))


def _load_experiment(arguments: Namespace) -> Experiment:
    configure()
    env_params, env_kwargs = (
        parse_assignments(arguments.env_params or []),
        parse_assignments(arguments.env_kwargs or []),
    )
    return load_run(arguments.directory, best=arguments.best, env_params=env_params, env_kwargs=env_kwargs)


def _get_label(arguments: Namespace) -> dict[str, Any]:
    return parse_assignments(arguments.where) | ({} if arguments.seed is None else {"seed": arguments.seed})


def _prepare_output_path(arguments: Namespace, directory: Path) -> Path:
    path, suffixes = arguments.out or directory / DEFAULT_OUTPUTS[arguments.command], _SUFFIXES[arguments.command]
    if path.is_dir() or path.suffix.lower() not in ("", *suffixes):
        cause = "is a directory" if path.is_dir() else f"has a suffix that {arguments.command} does not write"
        raise ValueError(f"--out {path} {cause}. Use a file name that ends in {' or '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if path.suffix else path.with_suffix(suffixes[0])


def _describe_implementations(run: Experiment) -> str:
    """Each implementation that a program of `run` uses. On a GPU, XLA is followed by the reason for the fallback."""
    on_gpu = jax.default_backend() == "gpu"
    texts = (
        f"{batch.implementation} ({batch.fallback_reason})"
        if on_gpu and batch.fallback_reason
        else batch.implementation
        for batch in run.study.batches
    )
    return ", ".join(dict.fromkeys(texts))


def _print_training_report(run: Experiment) -> int:
    report = run.evaluate()
    if run.directory is not None:
        speed = f" ({run.steps_played / run.train_seconds:,.0f} steps/s)" if run.train_seconds else ""
        print(format_report(report))
        print(
            f"Trained {run.steps_played:,} steps in {run.train_seconds:.2f} s{speed}, "
            f"after {run.compile_seconds:.1f} s of compiling."
        )
        print(f"Implementation: {_describe_implementations(run)}")
        print(f"Run directory: {run.directory}")
    return int(report["mean_return"] is None)
