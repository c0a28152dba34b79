"""The command line. Results go to standard output; progress, warnings and errors to standard error."""

import atexit
import gc
import shlex
import sys
import warnings
from collections.abc import Sequence

import jax

from reinforce_jax.cli.arguments import parse_arguments
from reinforce_jax.cli.commands import COMMANDS
from reinforce_jax.environments.host import is_environment_error
from reinforce_jax.experiment.training import Interrupted


def main(argv: Sequence[str] | None = None) -> int:
    # Importing and tracing create about a million long-lived objects, which are slow to scan for cycles.
    gc.set_threshold(100_000)
    # Triton's bindings print a leak report at exit if their objects are not collected.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            arguments = parse_arguments(argv)
            return COMMANDS[arguments.command](arguments) or 0
    except Interrupted as interruption:
        if interruption.run.directory is not None:
            directory = shlex.quote(str(interruption.run.directory))
            print(f"{interruption} To continue:\n  reinforce-jax resume {directory}", file=sys.stderr)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        print("Stopped. Any earlier checkpoints are intact.", file=sys.stderr)
        return 130
    except ValueError as error:
        if is_environment_error(error):  # the user needs its traceback
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(
            "error: Out of memory. Free some, or use a smaller batch. Any earlier checkpoints are intact.",
            file=sys.stderr,
        )
        return 1
    except OSError as error:
        if is_environment_error(error):
            raise
        hint = "Check the path, its permissions and the free space. Any earlier checkpoints are intact."
        print(f"error: {error}. {hint}", file=sys.stderr)
        return 1
