"""A `tf.function` that is given a new Python number, and so is traced, at each step."""

import tensorflow as tf
from loop import FIXED, KIB, watched


@tf.function
def discount(rewards, step):
    return tf.reduce_sum(tf.tanh(rewards * 0.99**step) + tf.exp(-rewards))  # leaks


for step in watched(64 * KIB):
    discount(tf.ones(4), tf.constant(float(step)) if FIXED else float(step))  # leaks
