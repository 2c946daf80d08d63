"""Runs other people's tests bare and under a forced watch, and compares the results one by one."""
