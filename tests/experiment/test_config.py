"""Presets, config files and flags."""

import codecs

import pytest
from conftest import TESTS

import reinforce_jax as rj
from reinforce_jax.cli.arguments import get_setting_overrides, parse_arguments
from reinforce_jax.experiment.config.presets import resolve_config

CONFIG_TEXT = (
    'env = "CartPole-v1"\nnum_updates = 100000\nlearning_rate = 1.0\nhidden = [8]\n\n[env_params]\ngravity = 5.0\n'
)


def resolve_file(tmp_path, content, *flags):
    (path := tmp_path / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_config(get_setting_overrides(parse_arguments(["train", *flags])), path)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CONFIG_TEXT.encode(),
        CONFIG_TEXT.replace("\n", "\r\n"),
        CONFIG_TEXT.replace("100000", "1e5"),
        CONFIG_TEXT.replace("1.0", "1").replace("[8]", "8"),
    ],
)
def test_encodings_line_endings_and_number_formats_are_accepted(tmp_path, content):
    config = resolve_file(tmp_path, content)
    assert config == rj.preset(
        "CartPole-v1", num_updates=100_000, learning_rate=1.0, hidden=(8,), env_params={"gravity": 5}
    )
    assert (type(config.num_updates), type(config.learning_rate)) == (int, float)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat = 1", "Did you mean 'learning_rate'"),
        ('gamma = "0.9"', "gamma is '0.9'. Expected a number"),
        ("gamma = true", "Expected a number"),
        ("gamma = nan", "gamma is nan"),
        ("num_seeds = -1", "num_seeds is -1"),
        ("num_updates = inf", "num_updates is inf"),
        ("bootstrap = 1", "true or false"),
        ("hidden = [8, 0]", "width in hidden is 0"),
        ("env_params = 3", "a table"),
        ("gamma = 0,9", "not valid TOML.*line 1"),
        ("gamma = 0.9".encode("utf-16"), "Save it as UTF-8"),
        ('env = "Acrobot-v1"', "sets env = 'Acrobot-v1'"),
        ('algorithm = "per-step"', "sets algorithm = 'per-step'"),
        ("[sweep]\ngamma = []", "at least one value"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        resolve_file(tmp_path, content, "CartPole-v1", "--algorithm", "vanilla")


def test_flags_override_the_file_and_the_file_overrides_the_preset(tmp_path):
    flags = "--learning-rate .5 --hidden 4 5 --no-scale-advantages --env-params tau=0.1 --sweep adam-b1=0,.5 --gamma 1"
    config = resolve_file(
        tmp_path, CONFIG_TEXT + "[sweep]\ngamma = [0.5, 0.9]\nenv_params.length = [1, 2]", *flags.split()
    )
    assert (config.learning_rate, config.hidden, config.scale_advantages, config.num_updates) == (
        0.5,
        (4, 5),
        False,
        100_000,
    )
    assert config.sweep == {"env_params.length": [1, 2], "adam_b1": [0, 0.5]}
    assert (config.environment()[1].gravity, config.environment()[1].tau) == (5, 0.1)
    assert config.schedule_updates == rj.preset("CartPole-v1").num_updates


def test_flags_are_spelt_and_typed_as_documented():
    flags = """CartPole-v1 --max-steps 9 --action-repeat 2 --action-mask legal --seed 3 --num-seeds 4 --num-updates 5
        --episodes-per-update 6 --split-episodes --gamma .7 --discount-gradient --baseline value_head --bootstrap
        --value-coef 8 --entropy-coef 0.9 --final-entropy-fraction 0.1 --learning-rate 1e-2 --final-rate-fraction 0.3
        --schedule-updates 1e3 --adam-b1 0.4 --adam-b2 0.5 --max-grad-norm 6 --network cnn --hidden 7 8
        --activation silu --no-normalize-observations --no-squash --log-std -1 --eval-episodes 2 --eval-greedy
        --log-every 3 --checkpoint-seconds 4 --checkpoint-every 5 --tensorboard --env-kwargs size=6"""
    assert resolve_config(get_setting_overrides(parse_arguments(["train", *flags.split()])), None) == rj.Config(
        "CartPole-v1", max_steps=9, action_repeat=2, action_mask="legal", seed=3, num_seeds=4, num_updates=5,
        episodes_per_update=6, split_episodes=True, gamma=0.7, discount_gradient=True, baseline="value_head",
        bootstrap=True, value_coef=8, entropy_coef=0.9, final_entropy_fraction=0.1, learning_rate=0.01,
        final_rate_fraction=0.3, schedule_updates=1000, adam_b1=0.4, adam_b2=0.5, max_grad_norm=6, network="cnn",
        hidden=(7, 8), activation="silu", normalize_observations=False, squash=False, log_std=-1, eval_episodes=2,
        eval_greedy=True, log_every=3, checkpoint_seconds=4, checkpoint_every=5, tensorboard=True,
        env_kwargs={"size": 6},
    )  # fmt: skip


def test_list_names_environments_and_algorithms(cli):
    assert {"CartPole-v1", "Breakout-MinAtar", "jumanji/TSP-v1", "vanilla", "per-step-baseline"} <= set(
        cli("list").split()
    )


@pytest.mark.parametrize("path", sorted((TESTS.parent / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_long_run_configs_override_their_presets(path):
    config = resolve_config({}, path)
    assert config.schedule_updates == config.num_updates > rj.preset(config.env).num_updates
    assert config.agent().estimator.num_episodes == config.episodes_per_update
