"""TF-Agents in graph mode, where each call of `step` adds ops. Use `leakwatch run`."""

import tensorflow.compat.v1 as tf
from loop import FIXED, KIB, paced
from tf_agents.environments import suite_gym, tf_py_environment

tf.disable_eager_execution()
env = tf_py_environment.TFPyEnvironment(suite_gym.load("CartPole-v1"))
action = tf.constant([0], tf.int64)
step = env.step(action)
with tf.Session() as session:
    session.run(env.reset())
    for _ in paced(32 * KIB):
        session.run(step if FIXED else env.step(action))  # leaks
