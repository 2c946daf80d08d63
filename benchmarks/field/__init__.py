"""Real training programs, healthy and with a planted leak, scored against the truth from outside."""
