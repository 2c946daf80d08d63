"""From readings to findings: what grows, whether it is a leak, and why."""
