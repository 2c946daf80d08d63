"""Hides TensorFlow from test programs that have no use for it.

Whatever imports torch's TensorBoard writer would import it too, which takes ten seconds.
"""

raise ModuleNotFoundError("No module named 'tensorflow'", name="tensorflow")
