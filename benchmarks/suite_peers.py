"""PPO from Stable-Baselines3, and PPO and PQN from rejax, with the settings published for these tasks."""

import functools
import itertools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import reinforce_jax as rj

# Called after each update with the step count and an evaluation function. Returns whether to continue.
ReportFn = Callable[[int, Callable[[], float]], bool]
# Trains one seed. Building a learner compiles everything that the seeds share.
Learner = Callable[[int, ReportFn], None]

# From hyperparams/ppo.yml in RL Baselines3 Zoo: the environment count, the schedule length and other settings.
ZOO_SETTINGS = {
    "gymnasium/CartPole-v1": (8, 100_000, {
        "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20,
        "learning_rate": lambda remaining: 1e-3 * remaining, "clip_range": lambda remaining: 0.2 * remaining,
    }),
    "gymnasium/LunarLander-v3": (16, 1_000_000, {
        "n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01,
    }),
}  # fmt: skip
# From rejax's configs/navix/doorkey_8x8.yaml and configs/brax/hopper.yaml.
DOOR_KEY_SETTINGS = {
    "num_envs": 128, "num_steps": 32, "num_epochs": 2, "num_minibatches": 32, "learning_rate": 3e-4,
    "max_grad_norm": 10, "gamma": 0.95, "gae_lambda": 0.9, "agent_kwargs": {"activation": "swish"},
}  # fmt: skip
HOPPER_SETTINGS = {
    "num_envs": 32, "num_steps": 32, "num_epochs": 9, "num_minibatches": 2, "learning_rate": 2.567e-4,
    "max_grad_norm": 1, "gamma": 0.995, "gae_lambda": 0.95, "agent_kwargs": {"activation": "tanh"},
}  # fmt: skip
MINATAR_SETTINGS = {
    "num_envs": 128, "num_steps": 32, "num_epochs": 2, "num_minibatches": 32, "learning_rate": 5e-4,
    "max_grad_norm": 10, "gamma": 0.99, "td_lambda": 0.65, "eps_start": 1.0, "eps_end": 0.05,
    "exploration_fraction": 0.1, "total_timesteps": 10_000_000,
}  # fmt: skip


def count_evaluation_episodes(name: str) -> int:
    """DoorKey's returns are 0 or 1 and approach the target slowly, so a small sample would reach it by chance."""
    return 512 if name == "navix/Navix-DoorKey-8x8-v0" else 128 if name.endswith("MinAtar") else 64


def build_stable_baselines_ppo(name: str, tuned: bool = True) -> Learner:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    (num_envs, steps, settings), env_id = ZOO_SETTINGS[name], name.partition("/")[2]

    def train(seed: int, report: ReportFn) -> None:
        envs = make_vec_env(env_id, num_envs if tuned else 1, seed=seed)
        model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **(settings if tuned else {}))

        def evaluate() -> float:
            count = count_evaluation_episodes(name)
            return evaluate_policy(model, make_vec_env(env_id, count, seed=model.num_timesteps), count)[0]

        class Reporter(BaseCallback):
            def _on_rollout_start(self) -> None:
                self.should_continue = not model.num_timesteps or report(model.num_timesteps, evaluate)

            def _on_step(self) -> bool:
                return self.should_continue

        model.learn(steps, Reporter())

    return train


class AutoResetEnvironment:
    """Adapts an environment to rejax: a `step` with five results, float observations and automatic resets.

    Like the suites' own wrappers, it samples a new initial state, except in Brax, where it reuses the first.
    """

    def __init__(self, name: str) -> None:
        self._env, self.default_params = rj.make(name)
        self._reuses_initial_state = name.startswith("brax/")

    def __deepcopy__(self, memo):
        return self

    def action_space(self, params):
        from gymnax.environments import spaces

        space = self._env.action_space(params)
        return spaces.Discrete(space.n) if hasattr(space, "n") else spaces.Box(space.low, space.high, space.shape)

    def observation_space(self, params):
        return jax.eval_shape(lambda: self.reset(jax.random.key(0), params)[0])

    def reset(self, key, params):
        state = self._env.reset_state(key, self.default_params)
        return self._observe(state), (state, jnp.int32(0), state if self._reuses_initial_state else None)

    def step(self, key, state, action, params):
        (state, step_index, cached_state), (key, reset_key) = state, jax.random.split(key)
        state, reward, terminated, truncated, _ = self._env.step_state(key, state, action, self.default_params)
        done = terminated | truncated | (step_index + 1 >= self.default_params.max_steps_in_episode)
        initial_state = self._env.reset_state(reset_key, self.default_params) if cached_state is None else cached_state
        state = jax.tree.map(lambda new, old: jax.lax.select(done, new, old), initial_state, state)
        return self._observe(state), (state, jnp.where(done, 0, step_index + 1), cached_state), reward, done, {}

    def _observe(self, state):
        return self._env.get_observation(state).astype(jnp.float32).ravel()


def build_rejax_ppo(name: str) -> Learner:
    import rejax

    env, settings = AutoResetEnvironment(name), HOPPER_SETTINGS if name == "brax/hopper" else DOOR_KEY_SETTINGS
    return _build_rejax_learner(name, rejax.PPO.create(env=env, normalize_observations=True, **settings))


def make_legacy_gymnax_environment(name: str):
    """Return a gymnax environment and its parameters, with the five-result `step` that rejax expects."""
    from gymnax.wrappers.compat import LegacyStepAPIWrapper

    class CopyableWrapper(LegacyStepAPIWrapper):
        """rejax copies its config, which fails for a wrapper that forwards attributes."""

        def __copy__(self):
            return self

        def __deepcopy__(self, memo):
            return self

    env, params = rj.make(name)
    return CopyableWrapper(env), params


def build_rejax_pqn(name: str) -> Learner:
    """With the network and the settings of Gallici et al. (2025), evaluated greedily."""
    import rejax
    from flax.training.train_state import TrainState
    from rejax.algos.algorithm import register_init
    from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

    class ConvolutionalQNetwork(DiscreteQNetwork):
        @nn.compact
        def __call__(self, observations):
            init = nn.initializers.he_normal()
            x = nn.relu(nn.LayerNorm()(nn.Conv(16, (3, 3), padding="VALID", kernel_init=init)(observations)))
            x = nn.relu(nn.LayerNorm()(nn.Dense(128, kernel_init=init)(x.reshape(len(x), -1))))
            return nn.Dense(self.action_dim)(x)

    class PublishedPQN(rejax.PQN):
        @classmethod
        def create_agent(cls, config, env, env_params):
            return {"agent": EpsilonGreedyPolicy(ConvolutionalQNetwork)((), None, env.action_space(env_params).n)}

        @register_init
        def initialize_network_params(self, rng):
            weights = self.agent.init(rng, jnp.zeros((1, *self.obs_space.shape)))
            gradient_steps = self.total_timesteps // self.minibatch_size * self.num_epochs
            schedule = optax.linear_schedule(self.learning_rate, 0, gradient_steps)
            optimizer = optax.chain(optax.clip_by_global_norm(self.max_grad_norm), optax.radam(schedule))
            return {"q_ts": TrainState.create(apply_fn=(), params=weights, tx=optimizer)}

        def make_act(self, state):
            return lambda observation, _: self.agent.apply(state.q_ts.params, observation[None])[0].argmax()

    env, params = make_legacy_gymnax_environment(name)
    return _build_rejax_learner(name, PublishedPQN.create(env=env, env_params=params, **MINATAR_SETTINGS))


def _build_rejax_learner(name: str, algorithm) -> Learner:
    from rejax.evaluate import evaluate

    env, params = algorithm.env, algorithm.env_params

    # rejax makes a new class for every state, which would recompile for every seed, so states are passed as leaves.
    structure = jax.tree.structure(jax.eval_shape(algorithm.init_state, jax.random.key(0)))

    def to_strongly_typed_leaves(state):
        return [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in jax.tree.leaves(state)]

    init = jax.jit(lambda key: to_strongly_typed_leaves(algorithm.init_state(key)))
    update = jax.jit(lambda leaves: to_strongly_typed_leaves(algorithm.train_iteration(structure.unflatten(leaves))))

    @jax.jit
    def compute_mean_return(leaves, seed):
        act, key = algorithm.make_act(structure.unflatten(leaves)), jax.random.key(seed)
        return evaluate(act, key, env, params, count_evaluation_episodes(name), params.max_steps_in_episode)[1].mean()

    def train(seed: int, report: ReportFn) -> None:
        leaves = init(jax.random.key(seed))
        for iteration in itertools.count(1):
            leaves = jax.block_until_ready(update(leaves))
            steps = iteration * algorithm.iteration_size
            if not report(steps, functools.partial(compute_mean_return, leaves, iteration)):
                return

    train(0, lambda *_: False)
    return train
