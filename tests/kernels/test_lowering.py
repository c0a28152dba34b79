"""The kernels compile for GPUs. Each test is a process, as the interpreter replaces Triton's compiler in this one."""

from importlib.util import find_spec

import pytest
from conftest import TESTS, wait_for_process

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not (find_spec("jax_triton") and find_spec("jax_cuda13_plugin")), reason="needs the extra cuda"),
]
BENCHMARKS = TESTS.parent / "benchmarks"
PREAMBLE = f"""
import functools, hashlib, sys
sys.path += [{str(BENCHMARKS)!r}, {str(TESTS / "kernels")!r}]
import kernel_resources, jax, jax_triton, reinforce_jax as rj
"""
LOWER_CASES = """
from test_primitives import CASES, map_in_kernel
jax_triton.triton_call = functools.partial(jax_triton.triton_call, compute_capability=90)
for name in sys.argv[1:]:
    function, shared, arrays = CASES[name]
    # Without stores of every result, Triton's passes take seconds and not minutes.
    def summarize(*arguments):
        return sum(jax.numpy.float32(leaf).sum() for leaf in jax.tree.leaves(function(*arguments)))
    program = jax.jit(lambda shared, arrays: map_in_kernel(functools.partial(summarize, *shared), *arrays))
    program.trace(shared, arrays).lower(lowering_platforms=("cuda",))
    print(name, kernel_resources.assemble_kernels(90)["test"], flush=True)
"""
HASH_PROGRAM = """
kernel_resources.simulate_gpu()
lowered = kernel_resources.lower_training(rj.preset("CartPole-v1", implementation="triton").agent(), 90).as_text()
print(lowered.count("triton_kernel_call"), hashlib.sha256(lowered.encode()).hexdigest())
"""


def test_the_default_agent_assembles_for_both_architectures_with_few_spills(python):
    output, _ = wait_for_process(python(BENCHMARKS / "kernel_resources.py", "default"))
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| default")]
    assert len(rows) == 4 and all(int(cell.split(" / ")[1]) <= 256 for row in rows for cell in row[3:5])


def test_the_primitives_assemble(python):
    names = ["floats", "int8", "uint16", "int32", "uint32", "booleans", "wide integers", "wide booleans", "structure"]
    names += ["reductions", "gathers", "scatters", "sorting", "control flow", "random"]
    output, _ = wait_for_process(python("-c", PREAMBLE + LOWER_CASES, *names))
    assert len(output.splitlines()) == len(names)


def test_two_processes_lower_the_same_program_so_that_the_persistent_cache_applies(python):
    processes = [python("-c", PREAMBLE + HASH_PROGRAM, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    first, second = (wait_for_process(process)[0].split() for process in processes)
    assert first == second and int(first[0]) >= 3
