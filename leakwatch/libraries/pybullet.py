from leakwatch.libraries.library import Cause, Library

LIBRARY = Library(
    "pybullet",
    causes=(
        Cause(
            "collision shapes",
            ("native",),
            "Collision shapes are made again and again, and each outlives the body that used it.",
            "Make each shape once and reuse it, or call `resetSimulation()` now and then.",
            native=("PhysicsServerCommandProcessor::processCreateCollisionShape",),
            package="pybullet",
        ),
    ),
)
