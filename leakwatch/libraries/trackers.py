"""The experiment trackers that `send_to` accepts. Each has a `<name>_client.py` in `trackers/`."""

WANDB, MLFLOW = "wandb", "mlflow"
# By the name of the setting's value, which is also that of the package and of the extra.
TRACKER_TITLES = {WANDB: "W&B", MLFLOW: "MLflow"}
# Lightning has two package names.
MLFLOW_LOGGER_MODULES = ("lightning.pytorch.loggers.mlflow", "pytorch_lightning.loggers.mlflow")
