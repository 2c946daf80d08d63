"""What passes between probes, analysis and processes, as frozen data."""
