"""The generated kernels, compiled for a GPU on a machine that needs none: registers, spills and launches.

It needs the extra `cuda`. Nothing runs, so the comparison with XLA before a kernel's first use is left out.
"""

import argparse
import collections
import functools
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

DUMP_DIRECTORY = tempfile.TemporaryDirectory()
os.environ |= {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "0", "JAX_TRITON_DUMP_DIR": DUMP_DIRECTORY.name}
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import harness  # noqa: E402
import jax  # noqa: E402
import jax_triton  # noqa: E402
import triton  # noqa: E402
from jax.experimental import topologies  # noqa: E402

import reinforce_jax as rj  # noqa: E402
from reinforce_jax.estimation.triton import backend, kernels, verification  # noqa: E402

# An H100 80GB HBM3, in the format of XLA's GpuTargetConfigProto.
H100 = """platform_name: "CUDA" dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""
TRITON_CALL = jax_triton.triton_call


def simulate_gpu():
    mock.patch.object(jax, "default_backend", lambda: "gpu").start()
    mock.patch("reinforce_jax.utils.memory._get_accelerator_stats", lambda: {"bytes_limit": 60 * 2**30}).start()
    mock.patch.object(backend, "find_missing_requirement", lambda *_: None).start()
    mock.patch.object(verification, "_compare_with_xla", lambda *_: None).start()


def lower_training(agent, capability, sharding=None):
    state = jax.eval_shape(agent.init, jax.random.key(0))
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), state)
    with (
        mock.patch.object(jax_triton, "triton_call", functools.partial(TRITON_CALL, compute_capability=capability)),
        mock.patch.object(kernels, "get_compute_capability", lambda: capability),
    ):
        return jax.jit(lambda state: agent.train(state, 4)).trace(state).lower(lowering_platforms=("cuda",))


def assemble_kernels(capability):
    """Registers, spilled bytes and bytes of shared memory of the kernels lowered since the last call, by name."""
    resources = {}
    for path in Path(DUMP_DIRECTORY.name).glob("*/*.ptx"):
        architecture = f"-arch=sm_{capability}{'a' * (capability == 90)}"
        command = [triton.knobs.nvidia.ptxas.path, "-v", architecture, path, "-o", os.devnull]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        report += path.with_suffix(".compile_info").read_text()
        patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"shared_mem_bytes: (\d+)"
        resources[path.stem] = [int(re.search(pattern, report)[1]) for pattern in patterns]
        path.unlink()
    return resources


def list_covered_presets():
    import gymnax

    for name in sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}):  # it downloads its data
        if rj.preset(name).agent().implementation == "triton":
            yield name


def measure_resources(name, episode_count, capability):
    overrides = {"implementation": "triton"} | ({"episodes_per_update": episode_count} if episode_count else {})
    if name == "default":
        agent = rj.reinforce(*rj.make("CartPole-v1"), **overrides)
    else:
        agent = rj.preset(name, **overrides).agent()
    start_time = time.process_time()
    lower_training(agent, capability)
    seconds, resources = time.process_time() - start_time, assemble_kernels(capability)
    cells = (" / ".join(map(str, resources.get(kernel, ["–"]))) for kernel in ("rollout", "gradient"))
    return name, agent.estimator.num_episodes, capability / 10, *cells, f"{seconds:.1f}"


def count_launches(implementation, max_steps):
    """Of one update in which an episode reaches `max_steps`: outside the loops over time, and in each of those."""
    env, env_params = rj.make("CartPole-v1")
    agent = rj.reinforce(
        env, env_params.replace(max_steps_in_episode=max_steps), episodes_per_update=4096, implementation=implementation
    )
    device = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]
    text = lower_training(agent, 90, jax.sharding.SingleDeviceSharding(device)).compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))

    def count_in(name):
        operations = collections.Counter(re.findall(r"\s(fusion|custom-call|copy|sort)\(", bodies[name]))
        loops = re.findall(r" while\(.*?body=%([\w.\-]+)(?:.*known_trip_count\D*(\d+))?", bodies[name])
        return " + ".join([str(operations.total()), *(f"{count or 'n'}·({count_in(body)})" for body, count in loops)])

    entry = re.search(r"^ENTRY %(\S+)", text, re.M)[1]
    return implementation, max_steps, count_in(re.search(r"body=%([\w.\-]+)", bodies[entry])[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["default", "presets", "launches"], help="the agent, or what to count")
    arguments = parser.parse_args()
    simulate_gpu()
    print(f"{harness.describe_platform()}, triton {triton.__version__}\n")
    if arguments.part == "launches":
        cases = [(implementation, limit) for implementation in ("triton", "xla") for limit in (500, 2000)]
        harness.print_table(["Implementation", "Time limit", "Launches"], (count_launches(*case) for case in cases))
    else:
        agents = [("default", count) for count in (32, 65536)]
        agents = [(name, None) for name in list_covered_presets()] if arguments.part == "presets" else agents
        print("Registers / spilled bytes / bytes of shared memory, and the seconds to generate and lower an update.\n")
        harness.print_table(
            ["Agent", "Episodes", "Capability", "Rollout", "Gradient", "Seconds"],
            (measure_resources(*agent, capability) for agent in agents for capability in (80, 90)),
        )
