"""`leakwatch attach` under stress, and beside `memray attach`."""
