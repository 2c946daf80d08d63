"""Trains PPO on Pendulum with torchrl."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

FRAMES, BATCH = 512, 64

network = torch.nn.Sequential(MLP(3, 2, num_cells=[64, 64]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
    return_log_prob=True,
)
critic = ValueOperator(MLP(3, 1, num_cells=[64, 64]), in_keys=["observation"])
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
objective = ClipPPOLoss(actor, critic)
optimizer = torch.optim.Adam(objective.parameters(), 3e-4)
buffer = ReplayBuffer(storage=LazyTensorStorage(FRAMES), sampler=SamplerWithoutReplacement())
collector = Collector(GymEnv("Pendulum-v1"), actor, frames_per_batch=FRAMES, total_frames=-1)
evaluation = GymEnv("Pendulum-v1")

for iteration, rollout in enumerate(collector):
    with torch.no_grad():
        buffer.extend(advantage(rollout))
    for _ in range(4 * FRAMES // BATCH):
        batch = buffer.sample(BATCH)
        losses = objective(batch)
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
        torch.nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
        optimizer.step()
    print(f"iteration {iteration} reward {rollout['next', 'reward'].mean():.3f}")
    if iteration % 10 == 9:
        with torch.no_grad():
            print(f"return {evaluation.rollout(200, actor)['next', 'reward'].sum():.1f}")
        torch.save(actor.state_dict(), "actor.pt")
