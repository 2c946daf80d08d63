"""Native growth inside `Session.run`: a queue that is filled and never drained."""

import tensorflow.compat.v1 as tf
from loop import FIXED, KIB, paced

tf.disable_eager_execution()
pending = tf.FIFOQueue(-1, tf.float32)
put, take = pending.enqueue(tf.random.uniform([8 * KIB])), pending.dequeue()
with tf.Session() as session:
    for _ in paced(32 * KIB):
        session.run(put)  # leaks
        if FIXED:
            session.run(take)
