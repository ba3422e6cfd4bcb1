"""Reinforcement learning: DQN on CartPole, with a replay buffer and a target network.

    pip install gymnasium
    python examples/recipes/reinforcement.py

Stop the script in any way, and run the same command again to resume it.
"""

import collections
import copy
import random

import gymnasium
import torch
from torch import nn

from reprieve_torch import guard

STEPS, LEARN_FROM, COPY_EVERY, BATCH_SIZE, DISCOUNT = 300, 50, 40, 32, 0.99


class ReplayBuffer:
    """It needs no `state_dict`, since the guard saves the attributes of a plain object."""

    def __init__(self, capacity):
        self.transitions = collections.deque(maxlen=capacity)

    def add(self, *transition):
        self.transitions.append(transition)

    def sample(self, count):
        chosen = random.sample(self.transitions, count)
        return [torch.tensor(column) for column in zip(*chosen, strict=True)]


def act(network, env, observation, step):
    if random.random() < max(0.05, 1 - step / STEPS):
        return int(env.action_space.sample())
    with torch.no_grad():
        return int(network(torch.tensor(observation)).argmax())


def learn(network, target, optimizer, batch):
    observations, actions, rewards, successors, terminated = batch
    with torch.no_grad():
        goals = rewards + DISCOUNT * target(successors).amax(1) * ~terminated
    values = network(observations).gather(1, actions[:, None])[:, 0]
    nn.functional.smooth_l1_loss(values, goals).backward()
    optimizer.step()
    optimizer.zero_grad()


random.seed(0)
torch.manual_seed(0)
env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
env.action_space.seed(0)
network = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
buffer = ReplayBuffer(capacity=200)

state = {
    "network": network,
    "target": target,
    "optimizer": optimizer,
    "buffer": buffer,
    "env": env,  # This brings its wrappers, its generator and that of its action space.
    "observation": env.reset(seed=0)[0].tolist(),
}
with guard("runs/reinforcement", state) as run:
    # A step is one action in the environment, whether or not the network learns in it.
    while run.steps < STEPS:
        action = act(network, env, state["observation"], run.steps)
        successor, reward, terminated, truncated, info = env.step(action)
        buffer.add(state["observation"], action, reward, successor.tolist(), terminated)
        if terminated or truncated:
            print(f"step {run.steps}: return {info['episode']['r']}")
            successor, _ = env.reset()
        state["observation"] = successor.tolist()
        if run.steps >= LEARN_FROM:
            learn(network, target, optimizer, buffer.sample(BATCH_SIZE))
        if run.steps % COPY_EVERY == 0:
            target.load_state_dict(network.state_dict())
        run.step()

print(f"values of the upright pole: {target(torch.zeros(4)).tolist()}")
