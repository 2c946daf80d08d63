"""Four env workers, of which one leaks. The variant is a start method and a kind of leak."""

from functools import partial

from envs import Leaky
from loop import FIXED, options, time_is_up

if __name__ == "__main__":
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    from leakwatch.sb3 import LeakWatchCallback

    method, how = options.variant
    makers = [partial(Leaky, how if index == 1 else None, FIXED) for index in range(4)]
    env = VecNormalize(SubprocVecEnv(makers, method))
    evaluation = EvalCallback(
        VecNormalize(SubprocVecEnv([Leaky], method)), eval_freq=2000, verbose=0
    )
    model = PPO("MlpPolicy", env, n_steps=256, batch_size=256, n_epochs=2, seed=options.seed)
    timer = ConvertCallback(lambda *_: not time_is_up())
    model.learn(10_000_000, callback=[LeakWatchCallback(), evaluation, timer])
