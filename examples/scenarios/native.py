"""Native memory that no Python object owns. The variant says how it is allocated."""

from loop import FIXED, KIB, options, watched
from simulator import library, module

(how,) = options.variant
if how == "thread":
    library.start_solver(16 * KIB, int(15_000 / options.rate), FIXED)
for step in watched(16 * KIB):
    if how == "malloc":
        library.integrate(16 * KIB, FIXED)  # leaks: malloc
    elif how == "mmap":
        library.render(16 * KIB, FIXED)  # leaks: mmap
    elif how == "new":
        module.step(16 * KIB, FIXED)  # leaks: new
    elif how == "decref":
        module.observe(16 * KIB, FIXED)  # leaks: decref
    elif how == "incref":
        action = {"torques": [bytes(16 * KIB)]}
        module.send(action, True)
        module.send(action, FIXED)  # leaks: incref
    elif how == "pool":
        library.take_from_pool(64 * KIB, FIXED)  # leaks: pool
    elif how == "arena":
        library.take_from_arena(16 * KIB, FIXED)  # leaks: arena
    elif how == "cache" and not (FIXED and step):
        library.load_mesh(16 * KIB, FIXED)  # leaks: cache
    elif how == "world":
        world = library.world_open(16 * KIB)  # leaks: world
        if FIXED:
            library.world_close(world)
