"""Shared benchmark utilities: command-line flags, interleaved timing and Markdown tables."""

import argparse
import importlib.util
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import reinforce_jax as rj

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
NEGLIGIBLE_LEARNING_RATE = 1e-9  # the optimiser runs, but the policy and its episode lengths do not change


def initialize_benchmark(
    description: str, parts: Iterable[str], add_arguments: Callable = lambda parser: None, cache: bool = False
) -> argparse.Namespace:
    """Parse the flags, and configure JAX equally for all implementations. Call this before importing gymnax."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(parts)}")
    parser.add_argument("--quick", action="store_true", help="a smoke test with small sizes; not for measurements")
    parser.add_argument("--plain", action="store_true", help="JAX's default XLA flags, instead of the command line's")
    add_arguments(parser)
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts):
        parser.error(f"choose parts from {', '.join(parts)}")
    arguments.parts = arguments.parts or list(parts)
    if not arguments.plain:
        rj.configure(cache=cache)
        os.environ["XLA_FLAGS"] += " --xla_cpu_prefer_vector_width=512"  # the agent sets this, so the references do too
    print(f"{describe_platform()}; XLA_FLAGS={os.environ.get('XLA_FLAGS', '')!r}\n", flush=True)
    return arguments


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def describe_hardware() -> str:
    if not is_cpu_backend():
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    cores = os.process_cpu_count()
    return f"{cores} core{'s' * (cores != 1)} of {names[0].partition(': ')[2] if names else platform.processor()}"


def describe_platform() -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "flax", "optax", "gymnax"))
    return f"{describe_hardware()}; Python {platform.python_version()}, {versions}"


class Timing(NamedTuple):
    rates: list[float]  # work items per second, one for each repeat
    compile_seconds: float  # the duration of the first call, minus the median duration

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        """The median, and half the range as a percentage of it."""
        return f"{format_si(self.median)} ±{(max(self.rates) - min(self.rates)) / 2 / self.median:.0%}"

    def format_speedup(self, reference: Timing) -> str:
        """Format the median ratio of the rates from the same repeat."""
        ratio = statistics.median(np.divide(self.rates, reference.rates))
        return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.2f}x"


def time_call(function: Callable, *args: Any) -> tuple[Any, float]:
    """Return the result of `function(*args)` and the seconds until it is ready on the device."""
    start_time = time.perf_counter()
    return jax.block_until_ready(function(*args)), time.perf_counter() - start_time


def time_interleaved(
    implementations: Mapping[Any, Callable[[], Any]], repeats: int, seconds: float = 0.3
) -> dict[Any, Timing]:
    """Time each implementation for at least `seconds` in each repeat. Each returns its number of work items."""

    def measure(run: Callable[[], Any], min_seconds: float) -> tuple[float, float]:
        item_count, call_count, start_time = 0, 0, time.perf_counter()
        while not call_count or time.perf_counter() - start_time < min_seconds:
            item_count += np.sum(jax.device_get(run()), dtype=np.int64)  # waits for the device
            call_count += 1
        elapsed = time.perf_counter() - start_time
        return float(item_count / elapsed), elapsed / call_count

    first_call_seconds = {name: measure(run, 0)[1] for name, run in implementations.items()}
    samples = [{name: measure(run, seconds) for name, run in implementations.items()} for _ in range(repeats)]
    timings = {}
    for name in implementations:
        rates, call_seconds = zip(*(sample[name] for sample in samples), strict=True)
        timings[name] = Timing(list(rates), max(first_call_seconds[name] - statistics.median(call_seconds), 0))
    return timings


def format_si(number: float) -> str:
    number = float(f"{number:.3g}")
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= scale:
            return f"{number / scale:.3g}{suffix}"
    return f"{number:.3g}"


def format_row(cells: Sequence[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print each row as soon as it is measured."""
    print(format_row(header), format_row(["---"] * len(header)), sep="\n")
    for cells in rows:
        print(format_row(cells), flush=True)
    print()


def measure_temporary_mib(function: Callable, *args: Any) -> float:
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes / 2**20


def make_environment(name: str, full_length: bool = False) -> tuple[Any, Any]:
    """With `full_length`, CartPole never terminates early, so no step is padding."""
    import gymnax

    env, params = gymnax.make(name)
    return env, params.replace(x_threshold=1e9, theta_threshold_radians=1e9) if full_length else params


def train_in_temporary_directory(config: rj.Config, callback: Callable | None = None) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        return rj.train(config, directory, callback=callback)
