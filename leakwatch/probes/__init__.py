"""Probes measure, and never judge."""
