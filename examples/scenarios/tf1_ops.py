"""A TF1-style script that adds ops in its loop. It has no callback: use `leakwatch run`."""

import tensorflow.compat.v1 as tf
from loop import FIXED, KIB, paced

tf.disable_eager_execution()
weights = tf.Variable(tf.zeros([4]))
decay = weights.assign(weights * 0.99 + 0.01)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in paced(32 * KIB):
        session.run(decay if FIXED else weights.assign(weights * 0.99 + 0.01))  # leaks
