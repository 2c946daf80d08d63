from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects
from transformers import TrainerControl, TrainerState, TrainingArguments

from leakwatch.transformers import LeakWatchCallback


@pytest.mark.parametrize(("is_pushed", "name"), [(True, "_leakwatch"), (False, "leakwatch")])
def test_the_folder_is_one_that_a_push_to_the_hub_leaves_out(is_pushed, name):
    arguments = TrainingArguments("out", push_to_hub=is_pushed, hub_model_id="nobody/nothing")
    callback = LeakWatchCallback()
    callback.on_train_begin(arguments, TrainerState(max_steps=1), TrainerControl())
    callback.on_train_end()
    assert Path("out", name, "report.json").exists()
    files = [str(each.relative_to("out")) for each in Path("out").glob("*/*")]
    uploaded = filter_repo_objects(
        files, ignore_patterns=["_*", "checkpoint-*"]
    )  # as `Trainer` does
    assert any(uploaded) != is_pushed


@pytest.mark.parametrize("is_training", [False, True])
def test_an_evaluation_is_watched_and_ends_no_training(is_training):
    callback, given = (
        LeakWatchCallback(),
        (TrainingArguments("out"), TrainerState(), TrainerControl()),
    )
    if is_training:
        callback.on_train_begin(*given)
    callback.on_prediction_step(*given)
    assert (callback.report.state, len(callback.report.processes) > 0) == ("running", True)
    callback.on_evaluate(*given)
    assert callback.report.state == ("running" if is_training else "finished")
    callback.on_train_end()
