"""The commands' arguments. `train` has a flag for every setting of `Config`."""

import argparse
import contextlib
import tomllib
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reinforce_jax.environments.registry import list_prefixes
from reinforce_jax.experiment.config.settings import SETTINGS
from reinforce_jax.experiment.reports.plots import X_LABELS
from reinforce_jax.experiment.storage.run_directory import DEFAULT_OUTPUTS
from reinforce_jax.routing.distances import METRICS
from reinforce_jax.utils.validation import make_unknown_name_error


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "reinforce-jax", description="REINFORCE in JAX: train, resume, compare and export."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, help: str, directory: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if directory:
            subparser.add_argument("directory", type=Path, metavar="DIR", help="a run's directory")
        return subparser

    train = add_command("train", "train on an environment, starting from its preset", directory=False)
    train.add_argument("env", nargs="?", metavar="ENV", help=SETTINGS["env"].metadata["help"])
    train.add_argument("--config", type=Path, metavar="FILE.toml", help="settings; flags override them")
    train.add_argument("--out", type=Path, metavar="DIR", help="the run's directory (default: a new one under runs/)")
    _add_setting_flags(train)
    resume = add_command("resume", "continue a stopped run, or extend a finished one")
    resume.add_argument("--num-updates", type=_parse_value, metavar="N", help="the run's total number of updates")
    resume.add_argument("--implementation", metavar="NAME", help="xla or triton, from now on (default: unchanged)")
    for subparser in (train, resume):
        _add_process_flags(subparser)

    evaluate = add_command("eval", "the mean, interquartile mean and 95 percent interval of the return")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--episodes", type=_parse_count, metavar="N", help="for each run (default: eval_episodes)")
    evaluate.add_argument(
        "--best-of", type=_parse_count, default=1, metavar="K", help="keep the best of K episodes per initial state"
    )
    evaluate.add_argument(
        "--multistart", action="store_true", help="force different initial actions in the K episodes of --best-of"
    )

    plot = add_command("plot", "draw learning curves, as PNG, PDF or SVG by the name of --out", directory=False)
    plot.add_argument("directories", type=Path, nargs="+", metavar="DIR", help="runs to draw side by side")
    plot.add_argument("--metric", help="a field of metrics.jsonl or evaluations.jsonl (default: the return)")
    plot.add_argument(
        "--evaluations",
        action=argparse.BooleanOptionalAction,
        help="draw evaluations.jsonl instead of metrics.jsonl (default: the return of evaluations, if there are any)",
    )
    plot.add_argument("--x", default="env_steps", choices=X_LABELS)

    render = add_command("render", "write one episode as a GIF")
    render.add_argument("--episode", type=_parse_count, default=0, metavar="N", help="the seed of the episode")
    render.add_argument("--max-frames", type=_parse_count, default=500, metavar="N")
    export = add_command("export", "write the policy as a file that runs with JAX alone")
    export.add_argument("--greedy", action="store_true", help="return the most likely action, and take no key")
    solve = add_command("solve", "find routes for instance files, with a policy trained on TSP or CVRP")
    _add_solve_flags(solve)
    for subparser in (evaluate, render):
        subparser.add_argument(
            "--greedy", action=argparse.BooleanOptionalAction, help="take the most likely action (default: eval_greedy)"
        )
    for subparser in (evaluate, render, export, solve):
        subparser.add_argument("--best", action="store_true", help="use the best policy from eval_every, not the last")
    for subparser in (evaluate, render, export):
        for flag in ("--env-params", "--env-kwargs"):
            subparser.add_argument(
                flag, nargs="+", action="extend", metavar="NAME=VALUE", help="override the environment"
            )
    for subparser in (render, export, solve):
        subparser.add_argument("--seed", type=_parse_count, help="which run (default: the first)")
        subparser.add_argument("--where", nargs="+", default=[], metavar="NAME=VALUE", help="which point of a sweep")
    for name, file_name in DEFAULT_OUTPUTS.items():
        help = f"default: {file_name} in the run's directory"
        commands.choices[name].add_argument("--out", type=Path, metavar="FILE", help=help)
    list_command = add_command("list", "the environments, suites and algorithms", directory=False)
    list_command.add_argument("suite", nargs="?", choices=list_prefixes(), help="list this suite's environments")

    arguments, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments:
        flags = [flag for action in commands.choices[arguments.command]._actions for flag in action.option_strings]
        raise make_unknown_name_error(
            "argument", unknown_arguments[0].partition("=")[0], flags, f"See `reinforce-jax {arguments.command} --help`"
        )
    return arguments


def _add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also a key of the config file. The defaults are the preset's."
    )
    options_by_type: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        dict: {"nargs": "+", "action": "extend", "metavar": "NAME=VALUE"},
        tuple: {"nargs": "*", "metavar": "N"},
        str: {"metavar": "NAME"},
        int: {"type": _parse_value, "metavar": "N"},
        float: {"type": _parse_value, "metavar": "X"},
    }
    for name, field in SETTINGS.items():
        choices = f": {', '.join(field.metadata['choices'])}" if field.metadata["choices"] else ""
        value_type = next(iter(typing.get_args(field.type)), field.type)  # int for `int | None`
        if name != "env":
            group.add_argument(
                f"--{name.replace('_', '-')}", help=field.metadata["help"] + choices, **options_by_type[value_type]
            )


def _add_solve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="in the format of TSPLIB or CVRPLIB, or a CSV")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each file")
    parser.add_argument("--seconds", type=float, default=0, metavar="S", help="search this long on each file")
    parser.add_argument("--starts", type=_parse_count, metavar="N", help="first nodes to decode from (default: all)")
    parser.add_argument("--capacity", type=float, metavar="X", help="of a vehicle, for a CSV with demands")
    parser.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="[NAME=]ROLE",
        help="the roles of a CSV's columns, by name or all in order: x, y, latitude, longitude, id, demand, capacity, "
        "depot or ignore",
    )
    parser.add_argument("--metric", choices=METRICS, help="the distance metric (default: the file's)")
    parser.add_argument("--solutions", type=Path, metavar="DIR", help="write a .tour or .sol there for each file")
    parser.add_argument("--pictures", type=Path, metavar="DIR", help="write a PNG there for each file")


def _add_process_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("devices and processes")
    group.add_argument("--cpu-devices", type=_parse_count, metavar="N", help="default: one for each core")
    group.add_argument("--distributed", action="store_true", help="join other processes, with settings from Slurm")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or name the address of process 0")
    group.add_argument("--num-processes", type=_parse_count, metavar="N")
    group.add_argument("--process-id", type=_parse_count, metavar="N")


def get_setting_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings from the flags, in the form of a parsed config file."""
    overrides = {name: value for name in SETTINGS if (value := getattr(arguments, name)) is not None}
    for name, value in overrides.items():
        if SETTINGS[name].type is dict:
            overrides[name] = parse_assignments(value, keep_dashes=name == "track")
        elif SETTINGS[name].type is tuple:
            overrides[name] = _parse_value(f"[{','.join(value)}]")
    return overrides


def get_distributed_arguments(arguments: argparse.Namespace) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, or None for a single process."""
    address, count, index = arguments.coordinator, arguments.num_processes, arguments.process_id
    if (address, count, index) == (None, None, None):
        return {} if arguments.distributed else None
    if None in (address, count, index) or not 0 <= index < count or not address.rpartition(":")[2].isdigit():
        raise ValueError(
            "Pass all three of --coordinator HOST:PORT, --num-processes and a --process-id below it. "
            "Under Slurm, pass --distributed alone."
        )
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address,  # listen there only, not on every interface
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def parse_assignments(assignments: list[str], keep_dashes: bool = False) -> dict[str, Any]:
    """Parse NAME=VALUE arguments. Dashes in names become underscores, unless `keep_dashes`."""
    for assignment in assignments:
        if "=" not in assignment:
            raise ValueError(
                f"{assignment!r} has no value. Write NAME=VALUE or NAME=VALUE,VALUE, and put ENV before the flags."
            )
    parts = (assignment.partition("=") for assignment in assignments)
    return {name if keep_dashes else name.replace("-", "_"): _parse_value(text) for name, _, text in parts}


def _parse_value(text: str) -> Any:
    """Parse a TOML value, a number or a comma-separated list. Anything else stays a string."""
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and "],[" in text.replace(" ", ""):  # lists, as in hidden=[32,32],[64,64]
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(f"value = [{text}]")["value"]
        if "," in text:
            return [_parse_value(part) for part in text.strip("[]").split(",") if part]
    try:
        return float(text)  # TOML has no .5
    except ValueError:
        return text


def _parse_count(text: str) -> int:
    value = _parse_value(text)
    if type(value) not in (int, float) or value < 0 or not float(value).is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer.")
    return int(value)
