"""Healthy programs on six further libraries, scored for false alarms."""
