"""Provokes races between leakwatch and the program that it watches."""
