"""Native growth inside `Session.run`: a queue that is filled and never drained."""

import tensorflow.compat.v1 as tf
from loop import FIXED, KIB, paced

tf.disable_eager_execution()
pending = tf.FIFOQueue(-1, tf.float32)
put = pending.enqueue(tf.random.uniform([8 * KIB]))
with tf.Session() as session:
    for step in paced(32 * KIB):
        session.run(put)  # leaks
        if FIXED and step % 20 == 19:
            session.close()
            session = tf.Session()
