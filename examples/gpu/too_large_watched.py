"""`too_large.py` in a `with LeakWatch()`, with the same variants. The model is made beforehand."""

from device import VARIANTS
from too_large import prepare, train

from leakwatch import LeakWatch

variant = VARIANTS[0] if VARIANTS else "batch"
if variant == "weights":  # making the model is what fails
    with LeakWatch() as watch:
        train(*prepare(variant), after_step=watch.step)
else:
    model, optimizer, inputs = prepare(variant)
    with LeakWatch() as watch:
        train(model, optimizer, inputs, after_step=watch.step)
