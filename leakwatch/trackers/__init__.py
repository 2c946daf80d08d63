"""`send_to`: the curves and the diagnosis, for the W&B or MLflow run that the program has opened."""

NOTES = ".leakwatch.trackers"  # the file that `notes.py` keeps in a run's folder
