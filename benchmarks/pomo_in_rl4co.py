"""rl4co's POMO on 50 cities, at the size of the TSP preset. `beside_rl4co.py` runs this; it needs no JAX."""

import json
import os
import sys
import time

import numpy as np
import torch
from rl4co.envs import TSPEnv
from rl4co.models import POMO
from rl4co.utils.ops import unbatchify

ENV = TSPEnv(generator_params={"num_loc": 50}, check_solution=False)
POLICY_KWARGS = {"embed_dim": 64, "num_encoder_layers": 2, "num_heads": 4, "feedforward_hidden": 128}
LEARNING_RATE = 1e-3  # its default of 1e-4 is for runs of days


def train(instances, starts, seconds):
    """Return the model and its episodes per second. This is POMO's training step without Lightning's overhead."""
    model = POMO(ENV, policy_kwargs=POLICY_KWARGS)
    optimizer, start_time, episode_count = torch.optim.Adam(model.parameters()), time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < seconds:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - elapsed / seconds)
        batch = ENV.reset(batch_size=[instances])
        output = model.policy(batch, ENV, phase="train", num_starts=starts)
        model.calculate_loss(
            batch, batch, output, *(unbatchify(output[name], starts) for name in ("reward", "log_likelihood"))
        )
        optimizer.zero_grad()
        output["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        episode_count += instances * starts
    return model, episode_count / elapsed


@torch.inference_mode()
def compute_best_return(model, coordinates):
    batch = ENV.generator([1])
    batch["locs"] = torch.tensor(coordinates[None], dtype=torch.float32)
    return model.policy(model.augment(ENV.reset(batch)), ENV, phase="test", num_starts=50)["reward"].max().item()


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    torch.manual_seed(100)
    seconds, cities = json.load(sys.stdin)
    train(2, 2, 0.1)
    rates = {
        f"{instances} × {starts}": train(instances, starts, seconds / 30)[1]
        for instances, starts in [(8, 16), (64, 50)]
    }
    model, rates["8 × 50"] = train(8, 50, seconds)
    returns = [compute_best_return(model.eval(), coordinates) for coordinates in np.array(cities)]
    print(json.dumps({"rates": rates, "returns": returns, "weights": sum(p.numel() for p in model.parameters())}))
