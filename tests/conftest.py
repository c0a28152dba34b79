import gc
import importlib.util
import os
import subprocess
import sys
import uuid
from pathlib import Path

import jax
import pytest

# Compiling is most of the tests' time, and LLVM's optimiser is much of that. XLA's own passes still run.
if os.environ.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("jax_plugins"):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    os.environ.setdefault("TRITON_INTERPRET", "1")
jax.config.update("jax_num_cpu_devices", 3)  # so that few counts divide evenly
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would round to 10 bits
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)  # tracing makes many objects, and few cycles

TESTS = Path(__file__).parent
cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs several CPU devices")


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels"):
        pytest.importorskip("triton")


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once(tmp_path_factory):
    """One compilation cache for all workers. It is in the session's temporary directory, so it starts empty."""
    from jax._src.lru_cache import LRUCache

    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_directory = session_directory.parent
    (cache_directory := session_directory / "compilation-cache").mkdir(exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def put_atomically(cache, key, value):
        """JAX writes an entry in place, so another worker could read it while it is incomplete."""
        temporary_path = Path(cache.path, f"{key}.{uuid.uuid4().hex}.tmp")
        temporary_path.write_bytes(value)
        temporary_path.replace(Path(cache.path, f"{key}-cache"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LRUCache, "put", put_atomically)
        yield


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def process_env(tmp_path_factory):
    """The environment of a child process: on the CPU, with the toy environments on its path and a separate cache."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    cache = str(tmp_path_factory.mktemp("cache"))
    return os.environ | {"PYTHONPATH": path, "JAX_COMPILATION_CACHE_DIR": cache, "JAX_PLATFORMS": "cpu"}


@pytest.fixture
def python(process_env, tmp_path):
    """Start Python with some arguments in the test's directory. Processes that outlive the test are killed."""
    processes = []

    def start_process(*arguments, env=(), **options):
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=process_env | dict(env), **pipes, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def wait_for_process(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return out, err


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command line in this process. Returns the standard output, or with `fails` the error message."""
    from reinforce_jax.cli import commands, main

    monkeypatch.setattr(commands, "configure", lambda **_: None)  # JAX has already processes here
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, fails=False):
        status = main([str(argument) for argument in arguments])
        out, run_command.err = capsys.readouterr()
        assert bool(status) == fails, run_command.err
        if fails:
            assert run_command.err.count("error: ") == 1 and "Traceback" not in run_command.err
        return run_command.err if fails else out

    return run_command
