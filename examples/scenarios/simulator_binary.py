"""A child that is not Python, and so can be watched only from outside."""

import subprocess

from loop import FIXED, KIB, watched

keep = "kept[0]" if FIXED else "kept[NR]"
child = subprocess.Popen(["awk", f"{{ {keep} = $0 }}"], stdin=subprocess.PIPE, bufsize=0)
for _ in watched(8 * KIB):
    child.stdin.write(b"x" * 8 * KIB + b"\n")
child.stdin.close()
