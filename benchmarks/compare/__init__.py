"""The suite `compare`: whether `leakwatch compare` is a gate that a team can rely on."""
