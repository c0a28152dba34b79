"""The agent on Gymnasium environments, compared with reference loops over the same environments."""

import functools
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium_toy_environments import AllSpacesEnv, MaskedEnv, Walk, make_walk

import reinforce_jax as rj
from reinforce_jax.agents.learner import derive_batch_key
from reinforce_jax.rollouts.spec import derive_episode_keys

KEY, TIME_LIMIT = jax.random.key(0), 12


class ReferenceEpisode(NamedTuple):
    actions: np.ndarray  # indices, counted from 0
    observations: np.ndarray
    rewards: np.ndarray
    infos: list
    truncated: bool


def make_linear_network(output_size, input_size=2):
    return (
        lambda key, observation: jax.random.normal(key, (input_size, output_size)),
        lambda weights, observation: observation @ weights,
    )


def compute_policy(weights, features):
    return np.exp(features @ weights) / np.exp(features @ weights).sum()


def compute_score(weights, features, action):
    """The gradient of log π(action) for a linear softmax policy."""
    return np.outer(features, np.eye(3)[action] - compute_policy(weights, features))


def derive_reset_seed(key, episode):
    return int(jax.random.key_data(derive_episode_keys(key, episode, 1)[0])[0]) >> 1


def run_reference_episode(env, seed, actions):
    """Run `actions`, the last of which must end the episode. The observations include the final one."""
    observations, rewards, infos = [np.array(env.reset(seed=seed)[0])], [], []
    for time, action in enumerate(actions):
        observation, reward, terminated, truncated, info = env.step(action - 1)
        observations.append(np.array(observation))
        rewards.append(np.asarray(reward).item())
        infos.append(dict(info))
        assert (terminated or truncated) == (time == len(actions) - 1)
    return ReferenceEpisode(actions, np.array(observations), np.array(rewards), infos, not terminated)


def replay_episodes(agent, state, key, episode_count):
    """Replay the agent's actions in each episode of `key` on a separate `Walk`."""
    episodes = jax.device_get(agent.play(state, key, episode_count))
    for episode, length in enumerate(episodes.mask.sum(0)):
        yield run_reference_episode(make_walk(), derive_reset_seed(key, episode), episodes.actions[:length, episode])


@pytest.fixture(scope="module")
def agent_and_state():
    """The batch takes two sub-batches, and the second has an idle slot."""
    agent = rj.reinforce(
        *rj.from_gymnasium(make_walk, num_envs=4),
        network=make_linear_network(3),
        optimizer=optax.sgd(1.0),
        baseline=rj.baselines.value(make_linear_network(1)),
        bootstrap=True,
        gamma=0.9,
        episodes_per_update=7,
        track={"cost": "sum", "success": "last"},
        reward=lambda step: step.reward - step.info["cost"]["moves"] * step.time + 0.1 * step.log_prob,
    )
    return agent, agent.init(KEY)


def test_episodes_match_a_reference_loop_with_the_same_seeds(agent_and_state):
    agent, state = agent_and_state
    episodes, result = jax.device_get((agent.play(state, KEY, 10), agent.evaluate(state, KEY, 10)))
    assert episodes.mask.shape == (TIME_LIMIT, 10) and set(result.truncated) == {True, False}
    references = replay_episodes(agent, state, KEY, 10)
    for episode, (actions, observations, rewards, infos, truncated) in enumerate(references):
        length = len(actions)
        np.testing.assert_allclose(episodes.observations[:length, episode], observations[:-1], rtol=1e-6)
        np.testing.assert_allclose(episodes.rewards[:length, episode], rewards, rtol=1e-6)
        assert not episodes.observations[length:, episode].any()
        assert result.returns[episode] == pytest.approx(rewards.sum(), abs=1e-5)
        assert (result.lengths[episode], result.truncated[episode]) == (length, truncated)
        assert result.info["cost.moves"][episode] == np.abs(actions - 1).sum()
        assert result.info["success"][episode] == infos[-1]["success"]
    assert len(set(episodes.observations[0, :, 0])) == 10


def test_update_matches_the_gradient_of_a_reference_loop(agent_and_state):
    agent, state = agent_and_state
    episodes = list(replay_episodes(agent, state, derive_batch_key(state), 7))
    assert {episode.truncated for episode in episodes} == {True, False}
    weights, value_weights = np.asarray(state.params, float), np.asarray(state.value_params, float)[:, 0]
    policy_gradient, value_gradient = np.zeros_like(weights), np.zeros_like(value_weights)
    steps = sum(len(episode.actions) for episode in episodes)
    for actions, observations, rewards, _, truncated in episodes:
        reward_to_go = observations[-1] @ value_weights if truncated else 0
        for time in reversed(range(len(actions))):
            features, action = observations[time], actions[time]
            log_prob = np.log(compute_policy(weights, features)[action])
            reward_to_go = rewards[time] - abs(action - 1) * time + 0.1 * log_prob + 0.9 * reward_to_go
            advantage = reward_to_go - features @ value_weights
            policy_gradient += compute_score(weights, features, action) * advantage / 7
            value_gradient += 2 * features * advantage / steps
    next_state, metrics = agent.update(state)
    np.testing.assert_allclose(next_state.params - state.params, policy_gradient, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(
        (next_state.value_params - state.value_params)[:, 0], value_gradient, rtol=1e-3, atol=1e-4
    )
    assert metrics.episode_return == pytest.approx(np.mean([episode.rewards.sum() for episode in episodes]), abs=1e-5)
    assert metrics.info["cost.moves"] == pytest.approx(
        np.mean([np.abs(episode.actions - 1).sum() for episode in episodes])
    )
    assert next_state.env_steps == metrics.env_steps == steps


def test_training_is_reproducible_and_does_not_retrace(agent_and_state):
    agent, state = agent_and_state
    expected_state, history = agent.train(state, 4)
    halfway_state, _ = agent.train(state, 2)
    agent.evaluate(halfway_state, KEY, 10)  # this reuses the same environment instances
    with jax.no_tracing():
        resumed_state, _ = agent.train(halfway_state, 2)
    jax.tree.map(np.testing.assert_array_equal, expected_state, resumed_state)
    assert len(set(np.asarray(history.env_steps))) > 1


def test_init_can_be_vmapped(agent_and_state):
    agent, state = agent_and_state
    np.testing.assert_allclose(jax.jit(jax.vmap(agent.init))(KEY[None]).params[0], state.params, rtol=1e-6)


def test_environment_exception_propagates_and_training_can_continue(agent_and_state, monkeypatch):
    agent, state = agent_and_state
    expected, _ = agent.update(state)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="^injected step failure$"):
        patch.setattr(Walk, "steps_until_failure", 9)
        agent.update(state)
    jax.tree.map(np.testing.assert_array_equal, agent.update(state)[0], expected)


def test_nan_parameters_evaluate_to_nan(agent_and_state):
    agent, state = agent_and_state
    assert np.isnan(agent.evaluate(state.replace(params=state.params * jnp.nan), KEY, 10).returns).all()


def test_features_that_require_a_jax_environment_are_rejected(agent_and_state):
    agent, state = agent_and_state
    env = rj.from_gymnasium(make_walk)
    starts = (np.zeros((2, 2)), None)
    for call, message in [
        (lambda: jax.jit(agent.update)(state), "outside jit and vmap"),
        (lambda: jax.vmap(lambda key: agent.evaluate(state, key, 2))(jax.random.split(KEY)), "outside jit and vmap"),
        (lambda: rj.rollout(lambda *_: jnp.zeros(3), None, *env, KEY, 2), "runs in Python"),
        (lambda: rj.gradient_diagnostics(agent, state, KEY), "runs in Python"),
        (lambda: rj.reinforce(*env, starts=starts), "starts.*seed"),
        (lambda: agent.evaluate(state, KEY, 2, starts=starts), "starts.*seed"),
        (lambda: rj.reinforce(*env, devices=jax.devices() * 2), "devices.*runs in Python"),
        (lambda: rj.reinforce(*env, track={"costs": "sum"}), "Did you mean 'cost.moves'"),
        (lambda: rj.reinforce(*env, max_steps=TIME_LIMIT + 1), "TimeLimit wrapper"),
        (lambda: rj.reinforce(*rj.from_gymnasium(Walk)), "no time limit"),
        (lambda: rj.reinforce(make_walk(), None), "rj.from_gymnasium"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_groups_share_the_initial_state_but_not_later_randomness():
    zero_action_network = (lambda key, observation: jnp.zeros(()), lambda _, observation: jnp.array([-1e9, 0.0, -1e9]))
    transitions = []

    class RecordingWrapper(gymnasium.Wrapper):
        def step(self, action):
            before, result = self.unwrapped.position, self.env.step(action)
            transitions.append((before, self.unwrapped.position))
            return result

    agent = rj.reinforce(
        *rj.from_gymnasium(lambda: RecordingWrapper(Walk()), num_envs=4),  # so that a group spans two sub-batches
        network=zero_action_network,
        baseline=rj.baselines.leave_one_out(3),
        episodes_per_update=6,
        max_steps=1,
    )
    agent.update(agent.init(KEY))
    initial, final = np.array(transitions).T
    assert len(set(initial[:3])) == len(set(initial[3:])) == 1 and initial[0] != initial[3] and len(set(final)) == 6


def test_greedy_baseline_and_multistart_give_the_exact_update():
    """Without noise the reward is position + 0.3·action, so every advantage is 0.3·(action − the greedy action)."""
    env, logits = rj.from_gymnasium(Walk, noise=0.0), jnp.array([0.5, 0.0, 0.2])
    network = (lambda key, observation: logits, lambda logits, observation: logits)
    settings = {"network": network, "optimizer": optax.sgd(1.0), "episodes_per_update": 6, "max_steps": 1}
    agent = rj.reinforce(*env, baseline=rj.baselines.greedy(2), **settings)
    state = agent.init(KEY)
    actions = np.asarray(agent.play(state, derive_batch_key(state), 6).actions[0])
    expected = (0.3 * actions[:, None] * (np.eye(3)[actions] - np.asarray(jax.nn.softmax(logits)))).mean(0)
    assert actions.any()
    np.testing.assert_allclose(agent.update(state)[0].params - logits, expected, atol=1e-5)
    assert (agent.play(state, KEY, 4, greedy=True, best_of=3, multistart=True).actions == 2).all()


def test_recurrent_state_and_action_repeat_match_a_reference_loop():
    summing_network = (  # its logits are linear in the cumulative sum of the observations
        lambda key, observation: jnp.zeros((2, 3)),
        lambda weights, total, observation: (total + observation, (total + observation) @ weights),
        lambda weights, observation: 2 * observation,
    )
    limit = 2 * 37 + 1  # several chunks, and a final action whose repeats are truncated
    agent = rj.reinforce(
        *rj.from_gymnasium(Walk, limit=limit, noise=0.0),
        network=summing_network,
        optimizer=optax.sgd(1.0),
        baseline=None,
        gamma=0.5,
        episodes_per_update=8,
        action_repeat=2,
        max_steps=limit,
        track={"cost.moves": "sum"},
    )
    weights = np.array([[0.3, 0.0, -0.3], [-0.5, 0.5, -0.5]])
    state = agent.init(KEY).replace(params=jnp.asarray(weights, jnp.float32))
    episodes = jax.device_get(agent.play(state, derive_batch_key(state), 8))
    gradient, steps, move_count = np.zeros_like(weights), [], 0
    for episode, length in enumerate(episodes.mask.sum(0)):
        env, actions = Walk(limit, 0.0), episodes.actions[:length, episode]
        observation, _ = env.reset(seed=derive_reset_seed(derive_batch_key(state), episode))
        rewards, scores = np.zeros(length), []
        total = 2 * observation
        for time, action in enumerate(actions):
            total = total + observation
            scores.append(compute_score(weights, total, action))
            for _ in range(2):
                if not env.is_done:
                    rewards[time] += env.step(action - 1)[1].item()
                    move_count += abs(action - 1)
        assert env.is_done
        steps.append(env.time)
        gradient += sum(score * (rewards[t:] @ 0.5 ** np.arange(length - t)) for t, score in enumerate(scores)) / 8
    next_state, metrics = agent.update(state)
    assert limit in steps and min(steps) < limit and next_state.env_steps == sum(steps)
    assert metrics.info["cost.moves"] == move_count / 8
    np.testing.assert_allclose(next_state.params - weights, gradient, rtol=1e-3, atol=1e-3)


def test_every_standard_space_is_supported():
    network = rj.networks.MLP((4,), squash=False, log_std=1.0)  # so that many actions lie on a bound
    agent = rj.reinforce(*rj.from_gymnasium(AllSpacesEnv), network=network, max_steps=1)
    state = agent.init(KEY)
    agent.play(state, KEY, 1)  # creates the instances
    AllSpacesEnv.returned_observations.clear()
    AllSpacesEnv.received_actions.clear()
    episodes = agent.play(state, KEY, 96)
    assert all(map(AllSpacesEnv.action_space.contains, AllSpacesEnv.received_actions))
    assert len(AllSpacesEnv.received_actions) == 96
    actions = jax.tree.map(lambda *rows: np.stack(rows), *AllSpacesEnv.received_actions)
    observations = jax.tree.map(lambda *rows: np.stack(rows)[None], *AllSpacesEnv.returned_observations)
    assert set(actions["shifted"]) == {-1, 0, 1} and set(actions["flags"].ravel()) == {0, 1}
    assert set(actions["ragged"][:, 0]) == {5, 6} and set(actions["ragged"][:, 1]) == {-2, -1, 0, 1}
    assert (actions["pair"][0].min(), actions["pair"][0].max()) == (-0.1, 0.1)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), episodes.observations, observations)


def test_masks_in_info_are_applied():
    agent = rj.reinforce(*rj.from_gymnasium(MaskedEnv), network=rj.networks.MLP(()), max_steps=9)
    assert (agent.evaluate(agent.init(KEY), KEY, 8).returns == 4).all()


def test_taxi_never_takes_a_masked_action():
    name = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
    env, params = rj.from_gymnasium(name)
    agent = rj.reinforce(env, params, network=rj.networks.MLP(()), episodes_per_update=2)
    state, taxi = agent.init(KEY), gymnasium.make(name)
    episodes = jax.device_get(agent.play(state, KEY, 2))
    assert episodes.mask.shape == (200, 2)
    assert episodes.rewards.min() == -1  # an illegal pickup or drop-off has reward -10
    for position, action in zip(
        episodes.observations["observation"][episodes.mask], episodes.actions[episodes.mask], strict=True
    ):
        assert taxi.unwrapped.action_mask(position)[action]
    observation, info = taxi.reset(seed=0)
    assert info["action_mask"][agent.act(state, env.observe(observation, info), KEY)]


def test_per_step_update_matches_a_reference_loop():
    agent = rj.per_step_reinforce(
        *rj.from_gymnasium(make_walk), network=make_linear_network(3), step_size=0.1, gamma=1.0
    )
    state = agent.init(KEY)
    ((actions, observations, rewards, *_),) = replay_episodes(agent, state, derive_batch_key(state), 1)
    weights = np.asarray(state.params, float)
    for time, (features, action) in enumerate(zip(observations, actions, strict=False)):
        weights = weights + 0.1 * rewards[time:].sum() * compute_score(weights, features, action)
    np.testing.assert_allclose(agent.update(state)[0].params, weights, atol=1e-4)
