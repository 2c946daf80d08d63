"""Stable-Baselines3's PPO with the callback, and an evaluation now and then."""

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from leakwatch.sb3 import LeakWatchCallback


class Evaluate(BaseCallback):
    def _on_training_start(self):
        self.returns = np.zeros(1000)
        # change: stays

    def _on_rollout_end(self):
        evaluate_policy(self.model, self.model.get_env(), n_eval_episodes=1, warn=False)
        # change: brief

    def _on_step(self):
        return True


model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, n_epochs=4, device="cpu")
# change: before the watch
model.learn(2048, callback=[Evaluate(), LeakWatchCallback()])
