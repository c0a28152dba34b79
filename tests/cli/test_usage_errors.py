"""A usage error prints one message and writes nothing."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train Cartpole", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --algorithm vanila", "Did you mean 'vanilla'"),
        ("train CartPole-v1 --gamma 2", "gamma is 2"),
        ("train CartPole-v1 --gamma high", "gamma is 'high'. Expected a number"),
        ("train CartPole-v1 --episodes-per-update 0", "episodes_per_update is 0"),
        ("train CartPole-v1 --episodes-per-update 1", "at least 2 episodes"),
        ("train CartPole-v1 --episodes-per-update 1e9", "At most"),
        ("train CartPole-v1 --num-seeds 1e9", "lower num_seeds"),
        ("train CartPole-v1 --hidden 46000 46000", "use a smaller network"),
        ("train Breakout-MinAtar --eval-episodes 1.6e7", "eval_episodes is too high"),
        ("train CartPole-v1 --num-updates 2.5", "Expected an integer"),
        ("train CartPole-v1 --learning-rat 1", "Did you mean '--learning-rate'"),
        ("train CartPole-v1 --baseline valeu", "Did you mean 'value'"),
        ("train CartPole-v1 --env-params gravty=1", "Did you mean 'gravity'"),
        ("train CartPole-v1 --env-params gravity=low", "type and shape of its default, 9.8"),
        ("train CartPole-v1 --env-kwargs size=3", "does not take"),
        ("train CartPole-v1 --sweep gamma=0.9,1.5", "gamma is 1.5"),
        ("train CartPole-v1 --sweep seed=8,16", "cannot be swept"),
        ("train CartPole-v1 --sweep hidden=8,8", "each once"),
        ("train CartPole-v1 --sweep baseline=none,valeu", "Did you mean 'value'"),
        ("train CartPole-v1 --sweep algorithm=vanilla,defalt", "Did you mean 'default'"),
        ("train CartPole-v1 --sweep episodes_per_update=8,1", "With episodes_per_update 1: "),
        (f"train CartPole-v1 --sweep activation=tanh,relu hidden={','.join(map(str, range(1, 130)))}", "258 programs"),
        ("train CartPole-v1 --sweep-presets a=1", "Omit sweep_presets"),
        ("train CartPole-v1 --action-mask legal", "none to choose from"),
        ("train CartPole-v1 --total-steps 0", "total_steps is 0"),
        ("train CartPole-v1 --total-steps 100 --schedule-updates 5", "schedules then run over steps"),
        ("train CartPole-v1 --eval-every -1", "eval_every is -1"),
        ("train CartPole-v1 --target-return 100", "from eval_every"),
        ("train CartPole-v1 --init-from nowhere", "holds no checkpoint"),
        ("train CartPole-v1 --init-from .", "holds no checkpoint"),
        ("train CartPole-v1 --algorithm per-step --entropy-coef 0.1", "need entropy_coef = 0"),
        ("train CartPole-v1 --config absent.toml", "absent.toml"),
        ("train CartPole-v1 --process-id 0", "all three"),
        ("train absent:make", "no module 'absent'"),
        ("train toy_environments.py:bandit", "write my_env:make"),
        ("train toy_environments:make_bandid", "Did you mean 'make_bandit'"),
        ("train toy_environments:make_sigmoid_policy", "not an environment"),
        ("train jumanji/Knapsak-v1", "Did you mean 'Knapsack-v1'"),
        ("train", "No environment"),
        ("resume nowhere", "holds no run"),
        ("eval .", "holds no run"),
    ],
)
def test_the_command_line_gives_one_message_and_writes_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8192")  # so that the same fits on every machine
    assert message in cli(*arguments.split(), fails=True)
    assert not list(tmp_path.iterdir())
