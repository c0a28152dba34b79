"""A setting that differs from its default changes the run, or is rejected."""

import dataclasses
import functools
import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tomli_w
import toy_environments
from assertions import assert_close
from gymnax.environments import spaces
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.experiment.config import agent_factory
from reinforce_jax.experiment.config.preset_tables import list_algorithms, load_preset_tables
from reinforce_jax.experiment.config.presets import resolve_config
from reinforce_jax.experiment.config.settings import SETTINGS

MODULE = "test_settings_take_effect"


class InfoEnvironment(toy_environments.ToyEnvironment):
    def step_env(self, key, state, action, params):
        return *super().step_env(key, state, action, params)[:-1], {"time": state.time}


def make_problem(box=True, gain=1.0):
    """Three items with a mask, and an image. With `box`, the action has a continuous part too."""

    def observe_fn(x, time):
        mask = x > -1
        return {"items": x, "image": jnp.ones((5, 5, 1)), "action_mask": (mask,) if box else mask}

    def transition_fn(key, x, action, time):
        return x, gain * sum(jax.tree.leaves(action)), False

    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ())]) if box else spaces.Discrete(3)
    return InfoEnvironment(
        transition_fn, lambda key: jax.random.normal(key, (3,)), observe_fn, actions
    ), toy_environments.Params(4)


class CustomNetwork(nn.Module):
    width: int = 2

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(3)(nn.Dense(self.width)(observation["items"]))


DISCRETE = {"env_kwargs": {"box": False}}
NETWORKS = {name: {"network": name} for name in agent_factory.NETWORKS} | {
    "attention": {"network": "attention", "network_kwargs": {"items": ["items"], "layers": 0}, **DISCRETE},
    "custom": {"network": f"{MODULE}:CustomNetwork", **DISCRETE},
}
BASELINES = {name: {"baseline": name} for name in agent_factory.BASELINES}
BASELINES["best_of"]["group_size"] = 2
CHANGES = {
    "env": "toy_environments:make_bandit", "algorithm": "vanilla", "env_params": {"scale": 2},
    "env_kwargs": {"gain": 3}, "loss": "toy_environments:negate_loss", "reward": "toy_environments:negate_reward",
    "max_steps": 3, "action_repeat": 2, "action_mask": "", "episodes_per_update": 8, "per_step": True, "gamma": 0.5,
    "discount_gradient": True, "baseline": "none", "group_size": 4, "whole_episode": True, "scale_advantages": False,
    "bootstrap": True, "value_coef": 2, "entropy_coef": 0.5, "final_entropy_fraction": 0.5, "optimizer": "sgd",
    "learning_rate": 0.5, "value_learning_rate": 0.5, "final_rate_fraction": 0.5, "schedule_updates": 7,
    "adam_b1": 0.5, "adam_b2": 0.5, "max_grad_norm": 1, "network": "mlp", "network_kwargs": {"hidden": [3]},
    "value_network_kwargs": {"hidden": [3]}, "hidden": [5], "activation": "relu", "normalize_observations": False,
    "squash": True, "log_std": 0, "multistart": True, "track": {"time": "sum"}, "total_steps": 99,
    "implementation": "xla",
}  # fmt: skip
# These drive the loop around the agent, regardless of its baseline and network. The tests of runs cover each.
RUN_SETTINGS = {
    "seed", "num_seeds", "sweep", "sweep_presets", "num_updates", "target_return", "init_from", "split_episodes",
    "eval_every", "eval_episodes", "eval_greedy", "log_every", "checkpoint_seconds", "checkpoint_every", "tensorboard",
}  # fmt: skip


def generate_base_configs():
    for (baseline, network), optimizer in itertools.product(
        itertools.product(BASELINES.values(), NETWORKS.values()), agent_factory.OPTIMIZERS
    ):
        yield rj.Config(f"{MODULE}:make_problem", optimizer=optimizer, **baseline, **network)


def describe_contents(value):
    """A comparable description of a value, including the closures of its functions."""
    if isinstance(value, functools.partial):
        return describe_contents([value.func, value.args, value.keywords])
    if hasattr(value, "__closure__"):
        return value.__qualname__, [describe_contents(cell.cell_contents) for cell in value.__closure__ or ()]
    if dataclasses.is_dataclass(value) or isinstance(value, toy_environments.ToyEnvironment):
        return type(value), describe_contents({name: part for name, part in vars(value).items() if name[0] != "_"})
    if isinstance(value, dict | list | tuple):
        return [describe_contents(part) for part in (value.items() if isinstance(value, dict) else value)]
    return re.sub("0x[0-9a-f]+", "", repr(value))


def trace_program(config):
    """The jaxpr of an agent's first update, with its constants."""
    agent = config.agent()
    traced = jax.make_jaxpr(lambda key: agent.update(agent.init(key)))(KEY)
    return re.sub("0x[0-9a-f]+", "", str(traced)), [np.asarray(constant).tolist() for constant in traced.consts]


def test_no_setting_is_untested():
    assert CHANGES.keys() | RUN_SETTINGS == SETTINGS.keys()


@pytest.mark.slow
def test_under_each_baseline_and_network_a_setting_reaches_the_agent_or_is_rejected(monkeypatch):
    monkeypatch.setattr(agent_factory, "reinforce", lambda *args, **kwargs: describe_contents([args, kwargs]))
    for base in generate_base_configs():
        before = base.agent()
        for name, value in CHANGES.items():
            if getattr(base, name) != value:
                try:
                    assert base.replace(**{name: value}).agent() != before, f"{name} is dropped under {base}"
                except ValueError as error:
                    assert re.search("would have no effect|per-step loops|Unknown argument|Cannot call", str(error))


@pytest.mark.slow
def test_a_setting_that_reaches_the_agent_changes_its_program():
    base = rj.Config(f"{MODULE}:make_problem", baseline="value", network="mlp", hidden=[2])
    required_baselines = {"group_size": "leave_one_out", "whole_episode": "leave_one_out", "value_coef": "value_head"}
    before = functools.cache(lambda baseline: trace_program(base.replace(baseline=baseline)))
    assert trace_program(base) == before("value")
    for name, value in (CHANGES | {"squash": False, "network": "cnn"}).items():
        if name not in ("algorithm", "per_step", "env", "multistart", "implementation"):
            baseline = required_baselines.get(name, "value")
            assert trace_program(base.replace(**{"baseline": baseline, name: value})) != before(baseline), name


@pytest.mark.parametrize(
    "settings",
    [
        {"baseline": "value", "group_size": 4},
        {"baseline": "standardize", "scale_advantages": False},
        {"baseline": "best_of", "group_size": 4, "gamma": 0.9},
        {"entropy_coef": 0, "final_entropy_fraction": 0.5},
        {"entropy_coef": 0, "final_rate_fraction": 1, "schedule_updates": 5},
        {"hidden": [], "activation": "relu"},
        {"hidden": [4], "network_kwargs": {"hidden": [8]}},
        {"max_steps": 300, "env_params": {"max_steps_in_episode": 100}},
    ],
)
def test_every_way_to_pass_a_setting_rejects_one_without_effect(settings, tmp_path):
    (first, value), *others = settings.items()
    (path := tmp_path / "some.toml").write_text(tomli_w.dumps(dict(others)))
    for make_config in (
        lambda: rj.Config("Pendulum-v1", **settings),
        lambda: rj.Config("Pendulum-v1").replace(**settings),
        lambda: rj.preset("Pendulum-v1", **settings),
        lambda: resolve_config({"env": "Pendulum-v1", first: value}, path),
    ):
        with pytest.raises(ValueError, match="would have no effect: it needs"):
            make_config()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("CartPole-v1 --squash", "continuous actions"),
        ("CartPole-v1 --sweep log_std=0,1", "continuous actions"),
        ("CartPole-v1 --sweep value_coef=1,2", "baseline = value_head"),
        ("CartPole-v1 --baseline best_of --group-size 2 --gamma 0.99", "a baseline that discounts"),
        ("CartPole-v1 --max-steps 1000", "after 500 steps. Raise env_params.max_steps_in_episode"),
        ("jumanji/Snake-v1 --env-params max_steps_in_episode=5000", "after 4000 steps. Raise its time_limit"),
        ("CartPole-v1 --network-kwargs outputs=value", "Unknown argument"),
        ("CartPole-v1 --eval-episodes 1e9", "from 1 to 16,777,216"),
        ("CartPole-v1 --schedule-updates 3e9", "from 1 to 2,147,483,647"),
        ("CartPole-v1 --log-every 1e30", "from 1 to 2,147,483,647"),
        ("CartPole-v1 --learning-rate 1e300", "from 0 to 3.4"),
        ("CartPole-v1 --hidden 1e6 1e6", "narrower layers"),
        ("CartPole-v1 --network-kwargs hidden=1e6,1e6", "narrower layers"),
    ],
)
def test_the_command_line_rejects_before_it_writes(cli, tmp_path, flags, message):
    assert message in cli("train", *flags.split(), fails=True)
    assert not list(tmp_path.iterdir())


def test_inactive_preset_settings_are_reset_and_restored():
    config = rj.preset("Pendulum-v1", baseline="value")
    assert (config.group_size, config.replace(baseline="leave_one_out").group_size) == (0, 4)
    assert rj.preset("Pendulum-v1", baseline="standardize").group_size == 0
    assert not rj.preset("CartPole-v1", "standardized").replace(baseline="none").scale_advantages
    best_of_config = rj.preset("Pendulum-v1", baseline="best_of")
    assert (best_of_config.gamma, best_of_config.replace(baseline="none").gamma) == (1, 0.975)
    assert rj.preset("CartPole-v1", baseline="best_of", group_size=4).replace(baseline="none").gamma == 0.99
    longer = rj.preset("jumanji/Game2048-v1", env_params={"max_steps_in_episode": 5000})
    assert longer.agent().estimator.policy.environment.max_steps == 5000


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"max_steps": 1000}, "a higher env_params.max_steps_in_episode"),
        ("jumanji/Snake-v1", {"env_params": {"max_steps_in_episode": 5000}}, "a higher env_kwargs.time_limit"),
    ],
)
def test_a_time_limit_above_that_of_the_environment_is_rejected(env, settings, message):
    with pytest.raises(ValueError, match=message):
        rj.preset(env, **settings).agent()


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (rj.preset("Pendulum-v1", baseline="value"), {"baseline": "leave_one_out"}),
        (rj.preset("Pendulum-v1", group_size=8).replace(baseline="value"), {"baseline": "leave_one_out"}),
        (rj.preset("Pendulum-v1", baseline="best_of"), {"baseline": "none"}),
        (rj.Config("CartPole-v1", adam_b1=0.5).replace(optimizer="sgd"), {"optimizer": "adam"}),
    ],
)
def test_equal_configs_give_equal_results_from_replace(config, changes):
    for equal_config in (dataclasses.replace(config), rj.Config.from_dict(config.to_dict())):
        assert equal_config == config
        assert equal_config.replace(**changes) == config.replace(**changes)


def test_a_stored_config_repeats_its_run(tmp_path):
    configs = [rj.preset(name) for name in load_preset_tables()["environments"]]
    configs += [rj.preset("Pendulum-v1", algorithm, squash=None) for algorithm in list_algorithms()]
    for config in configs:
        (path := tmp_path / "config.toml").write_text(tomli_w.dumps(config.to_dict()))
        assert resolve_config({}, path) == config
        assert resolve_config({"optimizer": "sgd"}, path).adam_b2 == 0.99


@pytest.fixture
def get_reinforce_arguments(monkeypatch):
    """The keyword arguments that a config passes to `reinforce`."""
    monkeypatch.setattr(agent_factory, "reinforce", lambda *_, **kwargs: kwargs)
    return lambda **settings: rj.Config("toy_environments:make_bandit", **settings).agent()


def apply_updates(optimizer, gradient, count):
    state, updates = optimizer.init(gradient), []
    for _ in range(count):
        step, state = optimizer.update(gradient, state)
        updates.append(-step)
    return np.array(updates)


def test_the_schedules_decay_linearly_and_then_stay_constant(get_reinforce_arguments):
    rates = {"optimizer": "sgd", "learning_rate": 2, "final_rate_fraction": 0.25, "schedule_updates": 3}
    kwargs = get_reinforce_arguments(**rates, entropy_coef=0.9, final_entropy_fraction=1 / 3)
    assert apply_updates(kwargs["optimizer"], jnp.ones(()), 5) == pytest.approx([2, 1.5, 1, 0.5, 0.5])
    assert [kwargs["entropy_coef"](jnp.int32(n)) for n in range(5)] == pytest.approx([0.9, 0.7, 0.5, 0.3, 0.3])


@pytest.mark.parametrize(("max_grad_norm", "step"), [(1, [0.6, 0.8]), (10, [3, 4]), (0, [3, 4])])
def test_max_grad_norm_clips_a_longer_gradient(get_reinforce_arguments, max_grad_norm, step):
    optimizer = get_reinforce_arguments(optimizer="sgd", learning_rate=1, max_grad_norm=max_grad_norm)["optimizer"]
    assert apply_updates(optimizer, jnp.array([3.0, 4.0]), 1)[0] == pytest.approx(step)


@pytest.mark.slow
def test_reinforce_and_the_config_have_the_same_defaults():
    agents = (
        rj.reinforce(*toy_environments.make_drifting_env()),
        rj.Config("toy_environments:make_drifting_env").agent(),
    )
    assert_close(*(agent.train(agent.init(KEY), 20)[0].weights for agent in agents))
