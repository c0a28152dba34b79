"""One episode as a GIF."""

from pathlib import Path
from typing import Any

import jax

from reinforce_jax.environments.adapter import Adapter
from reinforce_jax.environments.gymnax_binding import is_plain_gymnax
from reinforce_jax.environments.host import HostEnv
from reinforce_jax.environments.suites.jumanji import JumanjiEnv
from reinforce_jax.experiment.experiment import Experiment
from reinforce_jax.experiment.rendering.host_frames import record_frames
from reinforce_jax.experiment.storage.atomic import replace_atomically
from reinforce_jax.experiment.sweeps import get_env_params_at
from reinforce_jax.rollouts.state_recording import record_states

_FRAME_MILLISECONDS = {"v0": 20, "v1": 30}  # classic control is shown at about real time
_GRID_MILLISECONDS = 100  # slow enough to follow


def render_episode(
    run: Experiment, path: Path, label: dict[str, Any], *, episode: int = 0, greedy: bool = False, max_frames: int = 500
) -> tuple[int, float]:
    """Write the GIF of the run that `label` selects. Returns the number of steps shown and their total reward."""
    from PIL import Image

    from reinforce_jax.experiment.rendering.gymnax_renderers import RENDERERS

    batch_index, row = run.study.locate_run(run.index(**label))
    batch = run.study.batches[batch_index]
    env, name = batch.env, getattr(batch.env, "name", batch.config.env)
    has_renderer = isinstance(env, Adapter) and hasattr(env, "render_frame")
    if not (has_renderer or isinstance(env, HostEnv | JumanjiEnv) or name in RENDERERS):
        raise ValueError(
            f"There is no renderer for {batch.config.env}. Supported: the environments of Gymnasium, EnvPool, Jumanji, "
            f"Navix and XLand-MiniGrid, and {', '.join(RENDERERS)}."
        )
    agent, trained_state = run.select(**label)
    if not 0 <= episode < 2**32:  # JAX would keep only the low 32 bits
        raise ValueError(f"episode is {episode}. Expected a seed from 0 to {2**32 - 1:,}.")
    rollout_arguments = (agent.estimator.policy, trained_state.weights, jax.random.key(episode), greedy, max_frames)
    if isinstance(env, HostEnv):
        images, rewards = record_frames(*rollout_arguments)
        _write_gif(list(map(Image.fromarray, images)), path, 1000 / env.frames_per_second)
        return len(images) - 1, float(rewards.sum())
    states, rewards = record_states(*rollout_arguments)
    if len(rewards) < max_frames and not (is_plain_gymnax(env) or isinstance(env, Adapter | JumanjiEnv)):
        states = states[:-1]  # the wrapper has already reset the final state
    if isinstance(env, JumanjiEnv):
        _animate_jumanji(env, states, path)
    elif has_renderer:
        _write_gif([Image.fromarray(env.render_frame(state)) for state in states], path, _GRID_MILLISECONDS)
    else:
        params = get_env_params_at(batch.get_point(row), batch.env_params)
        frames = [RENDERERS[name](env, params, _unwrap_state(state)) for state in states]
        _write_gif(frames, path, _FRAME_MILLISECONDS.get(name.rpartition("-")[2], _GRID_MILLISECONDS))
    return len(rewards), float(rewards.sum())


def _write_gif(frames: list[Any], path: Path, milliseconds: float) -> None:
    duration = max(milliseconds, 20)  # browsers slow a faster GIF down
    with replace_atomically(path) as temporary_path:
        frames[0].save(temporary_path, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)


def _unwrap_state(state: Any) -> Any:
    return _unwrap_state(state.env_state) if hasattr(state, "env_state") else state


def _animate_jumanji(env: JumanjiEnv, states: Any, path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    animation = env.jumanji.animate(list(states), interval=250)
    with replace_atomically(path) as temporary_path:
        animation.save(temporary_path, writer="pillow", dpi=50)
