"""Pgx: its single-player games, 2048 and MinAtar."""

import jax

from reinforce_jax.core.spaces import Discrete
from reinforce_jax.environments.adapter import Adapter, StepResult, TimeLimitParams
from reinforce_jax.environments.types import EnvState

PACKAGE = "pgx"
_MAX_STEPS = 5000  # Pgx has no time limit. In 2048, this many moves suffice to reach the value 8,192.


def list_ids() -> list[str]:
    import pgx

    return sorted(pgx.available_envs())


def make_environment(name: str, /) -> tuple[PgxEnv, TimeLimitParams]:
    import pgx

    env = pgx.make(name)
    if env.num_players > 1:
        raise ValueError(
            f"pgx/{name} has {env.num_players} players, and REINFORCE trains one. "
            "Choose pgx/2048 or one of the pgx/minatar-… games."
        )
    (num_actions,) = jax.eval_shape(lambda: env.init(jax.random.key(0))).legal_action_mask.shape
    return PgxEnv(env, Discrete(num_actions)), TimeLimitParams(_MAX_STEPS)


class PgxEnv(Adapter):
    def reset_state(self, key: jax.Array, params: TimeLimitParams) -> EnvState:
        return self.suite_env.init(key)

    def step_state(self, key: jax.Array, state: EnvState, action: jax.Array, params: TimeLimitParams) -> StepResult:
        state = self.suite_env.step(state, action, key)
        return StepResult(state, state.rewards[0], state.terminated, state.truncated)

    def get_observation(self, state: EnvState) -> dict[str, jax.Array]:
        return {"board": state.observation, "action_mask": state.legal_action_mask}
