from typing import Any

_Array = memoryview[Any]  # of four-byte numbers, but for types and flags

def trace(
    first_edges: _Array,
    targets: _Array,
    references: _Array,
    types: _Array,
    flags: _Array,
    type_levels: _Array,
    flag_levels: _Array,
    roots: _Array,
    nodes: _Array,
    parents: _Array,
    ranks: _Array,
    /,
) -> tuple[int, int, int, int, int]:
    """Ranks every node, breadth first from each root, and fills in the last three arrays.

    A node is not reached before the level that its type and its flags give it. Returns the rank at
    which each of the four levels ends, and that at which garbage begins.
    """

def weigh(nodes: _Array, keys: _Array, weights: _Array, totals: _Array, /) -> None:
    """Adds to each rank's total the weight of its node's key or, with no keys, of its node."""

def add_upwards(parents: _Array, totals: _Array, /) -> None:
    """Adds each rank's total to those of all its ancestors."""

def dominate(
    first_edges: _Array,
    targets: _Array,
    types: _Array,
    nodes: _Array,
    ranks: _Array,
    parents: _Array,
    /,
) -> None:
    """Replaces each rank's parent by the nearest one through which every path to it leads."""

def inherit(parents: _Array, marks: _Array, /) -> None:
    """Gives each rank whose mark is 0 that of its nearest marked ancestor."""

def largest(nodes: _Array, values: _Array, found: _Array, /) -> int:
    """Finds the places, among `nodes` if there are any, of the largest values above 0, the earlier
    of equals first. Returns how many it found."""

def find(values: _Array, value: int, /) -> int:
    """The place of the first that is equal to it."""
