import os
import sys

# `python -m` puts the user's folder first, where a `resource.py` of theirs would hide the standard one.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from leakwatch.cli import main

main(prog_name="leakwatch")
