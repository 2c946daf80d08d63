"""The explain stage: one walk of the heap, from names that the user knows to what grows."""
