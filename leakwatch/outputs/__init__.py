"""Turns a report into TensorBoard events, JSON, console text and HTML."""
