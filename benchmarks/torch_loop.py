"""The tutorial form of REINFORCE: eager PyTorch on Gymnasium, one episode for each update."""

import gymnasium
import torch


def make_trainer(steps_per_call: int):
    """Return a function that continues training for at least `steps_per_call` steps and returns its step count."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the fastest setting for a network this small
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 128), torch.nn.ReLU(), torch.nn.Linear(128, 2))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)

    def train_on_episode() -> int:
        observation, _ = env.reset()
        log_probs, rewards, done = [], [], False
        while not done:
            policy = torch.distributions.Categorical(logits=network(torch.from_numpy(observation)))
            action = policy.sample()
            observation, reward, terminated, truncated, _ = env.step(action.item())
            log_probs.append(policy.log_prob(action))
            rewards.append(reward)
            done = terminated or truncated
        returns = [0.0]
        for reward in reversed(rewards):
            returns.append(reward + 0.98 * returns[-1])
        optimizer.zero_grad()
        (-torch.stack(log_probs) @ torch.tensor(returns[:0:-1])).backward()
        optimizer.step()
        return len(rewards)

    def train() -> int:
        step_count = 0
        while step_count < steps_per_call:
            step_count += train_on_episode()
        return step_count

    return train
