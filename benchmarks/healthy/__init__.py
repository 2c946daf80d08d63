"""Healthy programs on libraries that the analysis was never tried on, scored for false alarms."""
