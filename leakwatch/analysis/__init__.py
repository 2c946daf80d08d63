"""Pure functions from readings to findings: no clock, no I/O and no framework."""
