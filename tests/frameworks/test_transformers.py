from pathlib import Path

import pytest

from benchmarks.boards import board
from tests.programs import run

pytestmark = pytest.mark.xdist_group("frameworks")


def new_watch(**settings):
    from leakwatch.transformers import LeakWatchCallback

    return LeakWatchCallback(**settings)


@pytest.mark.parametrize(("is_pushed", "name"), [(True, "_leakwatch"), (False, "leakwatch")])
def test_the_folder_is_one_that_any_trainers_push_leaves_out(is_pushed, name):
    from huggingface_hub.utils import filter_repo_objects
    from transformers import TrainerControl, TrainerState, TrainingArguments

    arguments = TrainingArguments("out", push_to_hub=is_pushed, hub_model_id="nobody/nothing")
    callback = new_watch()
    callback.on_train_begin(arguments, TrainerState(max_steps=1), TrainerControl())
    callback.on_train_end()
    assert Path("out", name, "report.json").exists()
    # As `upload_folder` lists the files, with the patterns that `Trainer` gives it.
    files = [str(each.relative_to("out")) for each in Path("out").glob("**/*") if each.is_file()]
    assert list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"])) == []


def test_an_upload_of_the_working_folder_has_the_users_files_and_none_of_ours():
    output = run(
        """
        import pathlib, huggingface_hub, leakwatch
        api = huggingface_hub.HfApi()
        with leakwatch.LeakWatch(), leakwatch.LeakWatch(log_dir="board/leakwatch"):
            for name in ("report.json", "board/history.jsonl", "board/leakwatch/notes.txt"):
                pathlib.Path(name).write_text("{}")

        def list_and_stop(*given, **named):
            print("uploads", sorted(each.path_in_repo for each in list_files(*given, **named)))
            raise SystemExit

        list_files = api._prepare_upload_folder_additions
        api._prepare_upload_folder_additions = list_and_stop
        api.upload_folder(repo_id="nobody/nothing", folder_path=".", ignore_patterns="logs/*")
        """,
        LEAKWATCH_LOG_DIR="",
        HF_HUB_OFFLINE="1",
    ).output
    users = ["board/history.jsonl", "board/leakwatch/notes.txt", "program.py", "report.json"]
    assert f"uploads {users}" in output
    assert list(Path().glob("leakwatch_logs/*/report.json"))


@pytest.mark.parametrize("is_training", [False, True])
def test_an_evaluation_is_watched_and_ends_no_training(is_training):
    from transformers import TrainerControl, TrainerState, TrainingArguments

    callback, given = new_watch(), (TrainingArguments("out"), TrainerState(), TrainerControl())
    if is_training:
        callback.on_train_begin(*given)
    callback.on_prediction_step(*given)
    assert (callback.report.state, len(callback.report.processes) > 0) == ("running", True)
    callback.on_evaluate(*given)
    assert callback.report.state == ("running" if is_training else "finished")
    callback.on_train_end()


def trainer_of(callbacks, on_batch=lambda is_training, step: None):
    """It makes nine steps, logs at every third, and evaluates at every fourth."""
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Sequential):
        def forward(self, x, labels):
            on_batch(self.training, trainer.state.global_step)
            return {"loss": super().forward(x).sum()}

    arguments = TrainingArguments("out", max_steps=9, logging_steps=3, report_to=["tensorboard"])
    arguments.set_evaluate("steps", steps=4, delay=0)
    rows = [{"x": torch.ones(1), "labels": 0}] * 16
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = Trainer(Model(torch.nn.Linear(1, 1)), arguments, callbacks=callbacks, **data)
    return trainer


@pytest.mark.parametrize(("moment", "steps"), [((True, 1), 2), ((False, 4), 4), (None, 9)])
def test_the_stop_leaves_a_checkpoint(moment, steps):
    callback = new_watch(stop_before_limit=True)

    def on_batch(*now):
        if now == moment:
            callback._watch.hear_limit_is_imminent(is_across_steps=True)

    assert trainer_of([callback], on_batch).train().global_step == steps
    if moment:
        assert [each.name for each in Path("out").glob("checkpoint-*")] == [f"checkpoint-{steps}"]


def test_the_reporters_get_the_headline_and_nothing_else_does(capsys):
    trainer = trainer_of([new_watch()])
    trainer.train()
    (folder,) = {path.parent for path in Path().glob("**/runs/*/events.*")}
    events = board(folder)
    for name in ("train/loss", "train/leakwatch/rss"):
        assert [event.step for event in events.Scalars(name)] == [3, 6, 9]
    assert events.Scalars("train/leakwatch/rss")[-1].value > 100
    assert "leakwatch/rss" not in f"{capsys.readouterr()} {trainer.state.log_history}"
    assert not any("on_log" in vars(each) for each in trainer.callback_handler.callbacks)
