"""`send_to` with the real clients. Each program answers many questions, since they are slow to load."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from benchmarks.tracker_servers import (
    ON_THIS_HOST,
    MockWandb,
    Proxy,
    mlflow_runs,
    mlflow_server,
    wandb_runs,
)
from tests.programs import PATIENCE, ROOT, run, start, write

pytestmark = [pytest.mark.xdist_group("trackers"), pytest.mark.fast_clock]

RUN = ("-m", "leakwatch", "run")
CURVES = {f"leakwatch/{name}" for name in ("rss", "total", "leaks", "leak_mib_per_min")}
VERDICT, DIAGNOSIS = "leakwatch/verdict", "leakwatch/diagnosis"
# `leak_until` leaks on a line with Slack's and HTML's markup in it.
HELPERS = """
import json, os, pathlib, signal, sys, time
kept = []

def leak_until(is_done, each_step=lambda: None):
    while not is_done():
        kept.append(b"<!channel>```" * 4000 + bytes(len(kept) % 2))
        each_step()
        time.sleep(0.005)

def wait_until(is_done):
    while not is_done():
        time.sleep(0.02)

def reported_leak(folder="logs"):
    path = pathlib.Path(folder, "report.json")
    findings = json.loads(path.read_text())["findings"] if path.exists() else []
    return any(it["verdict"] == "leak" and it["holder"] for it in findings)

def is_noted(run_id):
    return any(run_id in it.read_text() for it in pathlib.Path("logs").rglob(".leakwatch.trackers"))
"""


def script(source, name="program.py"):
    return write(HELPERS + textwrap.dedent(source), name)


@pytest.fixture(autouse=True)
def on_this_host(monkeypatch):
    for name, value in ON_THIS_HOST.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Each test gets a copy, since making the tables takes as long as a test."""
    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    source = f"import mlflow; mlflow.MlflowClient('sqlite:///{path}')"
    subprocess.run(
        [sys.executable, "-c", source], env=os.environ | ON_THIS_HOST, cwd=path.parent, check=True
    )
    with contextlib.closing(sqlite3.connect(path)) as tables, tables:
        tables.execute("UPDATE experiments SET artifact_location = 'mlflow-artifacts:/0'")
    return path


@pytest.fixture
def server(empty_database, tmp_path):
    (folder := tmp_path / "server").mkdir()
    shutil.copy(empty_database, folder / "mlflow.db")
    with mlflow_server(folder) as port:
        yield port, folder / "mlflow.db"


@pytest.fixture
def proxy(server):
    proxy = Proxy(server[0])
    yield proxy
    proxy.close()


@pytest.fixture
def database(empty_database):
    shutil.copy(empty_database, "own.db")
    return Path("own.db").absolute()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def programs_part(values):
    """Without our keys, and W&B's clocks."""
    skipped = ("leakwatch/", "_timestamp", "_runtime", "_wandb")
    return {key: value for key, value in values.items() if not key.startswith(skipped)}


def test_wandb_rows_and_steps_are_those_of_a_bare_run_and_a_leak_has_one_alert():
    source = """
    import leakwatch, tensorboardX, wandb

    def board(run, step):
        writer.add_scalar("loss", step, step)
        writer.flush()

    STYLES = {
        "counted": lambda run, step: wandb.log({"loss": step}),
        "stepped": lambda run, step: [run.log({key: step}, step=10 + step) for key in "ab"],
        "sparse": lambda run, step: run.log({"loss": step}, step=7 * step, commit=True),
        "silent": lambda run, step: None,
        "beside": lambda run, step: run.log({"loss": step}),
        "synced": board,
    }

    def trial(style, name, pause):
        global writer
        how = {"reinit": "create_new"} if style == "beside" else {}
        with wandb.init(id=name, sync_tensorboard=style == "synced", **how) as run:
            writer = style == "synced" and tensorboardX.SummaryWriter(f"board/{name}")
            wait_until(lambda: not pause or is_noted(name))
            for step in range(20):
                time.sleep(pause * (3 if writer else 1))
                STYLES[style](run, step)
            run.summary["best"] = 1
            time.sleep(pause and writer and 7)  # W&B reads events every 5 s, and finds no more
            if writer:
                writer.close()
        wandb.tensorboard.unpatch()

    for style in STYLES:
        trial(style, f"bare-{style}", 0)
    with leakwatch.LeakWatch(send_to="wandb") as watch:
        for style in STYLES:
            trial(style, style, 0.05)
        with wandb.init(id="leaking") as run:
            is_confirmed = lambda: "confirmed" in [it.confidence for it in watch.report.findings]
            leak_until(lambda: is_confirmed() and reported_leak(), lambda: [watch.step(), watch.end_cycle()])
        run = wandb.init(id="unfinished")
        wait_until(lambda: is_noted("unfinished"))
    """
    # Otherwise W&B imports TensorFlow, to patch its writer too.
    program = run(
        script(source),
        PYTHONPATH=f"{ROOT}:{ROOT}/tests/quick_imports",
        HIDDEN_PACKAGES="tensorflow torch",
    )
    runs = wandb_runs(Path("wandb"))
    assert len(runs) == 14 and "cannot send" not in program.output
    for style in ("counted", "stepped", "sparse", "silent", "beside", "synced"):
        bare, watched = runs[f"bare-{style}"], runs[style]
        assert len(bare["rows"]) == (0 if style == "silent" else 20)
        assert [*map(programs_part, watched["rows"])] == [*map(programs_part, bare["rows"])], style
        assert programs_part(watched["summary"]) == programs_part(bare["summary"]) != {}
        assert any(row.keys() >= CURVES for row in watched["rows"]) == (style != "silent"), style
        assert watched["summary"].keys() >= {*CURVES, VERDICT, DIAGNOSIS}
        assert "leakwatch/diagnosis.txt" in watched["files"]
        assert not (watched["alerts"] or bare["file"])
    for name in ("leaking", "unfinished"):
        assert runs[name]["summary"][VERDICT] == "leak"
        assert "<!channel>" in runs[name]["summary"][DIAGNOSIS] and "kept" in runs[name]["file"]
    assert "finished after" in runs["unfinished"]["summary"][DIAGNOSIS]
    ((title, text),) = runs["leaking"]["alerts"] + runs["unfinished"]["alerts"]
    assert title == "leakwatch found a leak" and "MiB/min" in text
    assert "<" not in text and text.count("`") == 6


def test_mlflow_on_sqlite_with_nested_runs_threads_and_forks(database):
    source = """
    import multiprocessing, threading, leakwatch, mlflow, sqlalchemy
    mlflow.set_tracking_uri("sqlite:///own.db")
    mlflow.set_experiment("own")

    def trial(name):
        with mlflow.start_run(run_name=name, nested=True) as run:
            wait_until(lambda: is_noted(run.info.run_id))
            for step in range(20):
                mlflow.log_metric("loss", step, step=step)
                watch.step()
                time.sleep(0.05)

    def hold_our_transaction(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO metrics") and not is_inside.is_set():
            is_inside.set()
            time.sleep(0.2)

    with leakwatch.LeakWatch(send_to="mlflow") as watch:
        thread = threading.Thread(target=trial, args=["threaded"])
        thread.start()
        thread.join()
        with mlflow.start_run(run_name="outer") as outer:
            trial("first")
            trial("second")
            is_inside = threading.Event()
            sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", hold_our_transaction)
            is_inside.wait()
            log = lambda: mlflow.MlflowClient().log_metric(outer.info.run_id, "forked", 1)
            child = multiprocessing.get_context("fork").Process(target=log)
            child.start()
            child.join()
            leak_until(reported_leak, watch.step)
    """
    program = run(script(source))
    runs = mlflow_runs(database)
    assert runs.keys() == {"threaded", "outer", "first", "second"}
    assert "cannot send" not in program.output
    for name, each in runs.items():
        assert each["status"] == "FINISHED" and each["metrics"].keys() >= CURVES
        assert each["tags"][DIAGNOSIS] == each["file"] != ""
        assert (each["tags"][VERDICT] == "leak") == (name == "outer")
        if name != "outer":
            assert each["metrics"]["loss"] == [(step, step) for step in range(20)]
            steps = [step for step, _ in each["metrics"]["leakwatch/rss"]]
            assert steps == sorted(steps) and steps[0] == 0 < steps[-1] <= 22
    assert runs["outer"]["metrics"]["forked"] == [(0, 1)]
    assert "finished after" in runs["outer"]["file"] and "kept" in runs["outer"]["file"]


KILLED = """
import mlflow, psutil, wandb
mlflow.set_tracking_uri(sys.argv[1])
with mlflow.start_run(run_name=sys.argv[2]) as run, wandb.init(id=sys.argv[2]):
    wait_until(lambda: is_noted(run.info.run_id) and is_noted(sys.argv[2]))
    limit = int(os.environ["LEAKWATCH_MEMORY_LIMIT"])
    everyone = [psutil.Process(), *psutil.Process().children()]
    while sum(it.memory_info().rss for it in everyone) < 1.2 * limit:
        kept.append(b"x" * 2**22)
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("shell", [False, True], ids=["program", "script"])
def test_leakwatch_run_sends_the_post_mortem_and_keeps_the_password_to_itself(server, shell):
    uri, name = f"http://ann:letmein@127.0.0.1:{server[0]}", f"killed-{shell}"
    launcher = (*RUN, "--send-to", "wandb,mlflow", "--memory-limit", 700 * 2**20)
    if shell:
        launcher += ("sh", "-c", f'{sys.executable} -c pass; {sys.executable} "$@"; exit 3', "sh")
    status = 3 if shell else -signal.SIGKILL
    program = run(script(KILLED), uri, name, launcher=launcher, status=status)
    ours, offline = mlflow_runs(server[1])[name], wandb_runs(Path("wandb"))[name]
    assert ours["status"] == "RUNNING" and offline["exit"] is None
    assert ours["tags"][VERDICT] == "out_of_memory", program.output
    assert "out of memory" in ours["file"] and ours["file"] == offline["file"]
    assert "nothing was sent" not in program.output and "did not reach" not in program.output
    stored = [file.read_bytes() for file in program.folder.rglob("*") if file.is_file()]
    assert not any(b"letmein" in each for each in stored if b"View run" not in each)


def test_a_lone_process_that_is_killed_gets_its_post_mortem_into_an_online_wandb_run():
    source = """
    import leakwatch, wandb
    with leakwatch.LeakWatch(send_to="wandb") as watch, wandb.init(id="online"):
        leak_until(reported_leak, watch.step)
        wait_until(watch.step)
    """

    def sent(name):
        return [variables for each, variables in mock.queries if each.lower() == name]

    with (
        MockWandb() as mock,
        start(script(source), **mock.variables) as program,
    ):
        program.until_leak()
        wait_until(lambda: b"kept" in mock.files.get("leakwatch/diagnosis.txt", b""))
        os.kill(program.process.pid, signal.SIGKILL)
        program.process.wait()
        wait_until(lambda: b"killed" in mock.files["leakwatch/diagnosis.txt"])
        mock.shutdown()
    assert len(sent("notifyscriptablerunalert")) == 1, program.output
    summary = json.loads(sent("upsertbucket")[-1]["summaryMetrics"])
    assert summary["loss"] == 1 and "killed" in summary[DIAGNOSIS]
    assert {it.get("name") for it in sent("upsertbucket")} <= {"online", None}
    assert not any(it.get("state") for it in sent("upsertbucket"))
    assert not any(it.get("complete") for it in mock.streamed)


def test_the_next_run_sends_the_post_mortem_and_an_outage_loses_nothing(server, proxy):
    source = """
    import leakwatch, mlflow
    name = sys.argv[1]
    run = mlflow.start_run(run_name=name)
    with leakwatch.LeakWatch(send_to="mlflow") as watch:
        print("opened", flush=True)
        wait_until(pathlib.Path("outage").exists)
        leak_until(reported_leak, watch.step)
        print("trained", flush=True)
        wait_until(pathlib.Path("hung").exists)
    import atexit
    atexit.unregister(mlflow.tracking.fluent._safe_end_run)  # which would wait for the server
    """

    def later_steps():
        return [
            step for step, _ in mlflow_runs(server[1])["later"]["metrics"].get("leakwatch/rss", ())
        ]

    variables = {"MLFLOW_TRACKING_URI": proxy.url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    with start(script(source), "earlier", **variables) as program:
        program.wait_for_output("opened")
        os.kill(program.process.pid, signal.SIGKILL)
    with start(script(source), "later", **variables) as program:
        wait_until(lambda: "killed after" in mlflow_runs(server[1])["earlier"]["file"])
        proxy.state = "dead"
        Path("outage").touch()
        program.wait_for_output("trained")
        before = mlflow_runs(server[1])["later"]
        proxy.state = "healthy"
        wait_until(lambda: "kept" in mlflow_runs(server[1])["later"]["file"])
        wait_until(lambda: len(later_steps()) > len(before["metrics"].get("leakwatch/rss", ())) + 3)
        proxy.state = "hung"
        Path("hung").touch()
        program.finish()  # while the server has yet to answer
    runs = mlflow_runs(server[1])
    assert runs["earlier"]["status"] == "RUNNING" and before["tags"].get(VERDICT) != "leak"
    # The steps were made during the outage, so the points on the way up were kept until it was over.
    assert len(set(later_steps())) > 4
    assert program.output.count("cannot send to MLflow") == 1


def test_attach_sends_to_the_run_and_leaves_no_hook():
    source = """
    import wandb
    with wandb.init(id="attached") as run:
        hooks = lambda: (len(run._teardown_hooks), sorted(vars(run)))
        before = hooks()
        print("opened", flush=True)
        while not pathlib.Path("left").exists():
            run.log({"loss": 1})
            time.sleep(0.05)
        assert hooks() == before
    """
    with start(script(source)) as program:
        program.wait_for_output("opened")
        command = ("-m", "leakwatch", "attach", "--send-to", "wandb", "--seconds", 20)
        attach = run(Path(str(program.process.pid)), launcher=command, folder="attach")
        Path("left").touch()
        program.finish()
    attached = wandb_runs(Path("wandb"))["attached"]
    assert any(row.keys() >= CURVES for row in attached["rows"]), attach.output
    assert "finished after" in attached["summary"][DIAGNOSIS] and "nothing was" not in attach.output


def test_rank_0s_run_gets_the_leak_of_rank_1(database):
    source = """
    import leakwatch
    if os.environ["RANK"] == "0":
        import mlflow
        mlflow.set_tracking_uri("sqlite:///own.db")
        mlflow.set_experiment("own")
        mlflow.start_run(run_name="job")
        pathlib.Path("opened").touch()
    wait_until(pathlib.Path("opened").exists)
    with leakwatch.LeakWatch(send_to="mlflow", log_dir="job") as watch:
        if os.environ["RANK"] == "1":
            leak_until(lambda: reported_leak("job"), watch.step)
        wait_until(lambda: reported_leak("job"))
    """
    with (
        start(script(source), RANK="0", WORLD_SIZE="2") as first,
        start(Path("program.py"), RANK="1", WORLD_SIZE="2", folder="second") as second,
    ):
        output = first.finish().output + second.finish().output
    (job,) = mlflow_runs(database).values()
    assert "leak in rank 1 main" in job["file"] and "nothing was sent" not in output
    assert job["metrics"]["leakwatch/leaks"][-1][1] == 1


def test_the_frameworks_loggers_get_each_curve_once(database):
    """Lightning's first logger has no active run, and is found with no callback."""
    source = """
    import leakwatch, lightning, mlflow, stable_baselines3, torch, transformers, wandb
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
    from leakwatch import lightning as for_lightning, sb3, transformers as for_transformers

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def forward(self, x):
            time.sleep(0.05)
            return {"loss": self.layer(x).sum()}
        def training_step(self, batch):
            self.log("loss", loss := self(**batch)["loss"], batch_size=1)
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data, both = [{"x": torch.ones(1)}] * 30, ["wandb", "mlflow"]
    def fit(name, *callbacks):
        loggers = [MLFlowLogger("own", name, "sqlite:///own.db"), WandbLogger(id=name)]
        lightning.Trainer(
            logger=loggers, callbacks=list(callbacks), max_epochs=1, log_every_n_steps=1,
            enable_checkpointing=False, enable_progress_bar=False,
        ).fit(Model(), torch.utils.data.DataLoader(data))
        wandb.finish()

    with leakwatch.LeakWatch(send_to=both):
        fit("plain")
    fit("callback", for_lightning.LeakWatchCallback(send_to=both))

    os.environ.update(WANDB_RUN_ID="trainer", MLFLOW_EXPERIMENT_NAME="own")
    wandb.teardown()
    arguments = transformers.TrainingArguments(
        "out", run_name="trainer", report_to=both, logging_steps=1, max_steps=30, save_strategy="no"
    )
    callbacks = [for_transformers.LeakWatchCallback(send_to=both)]
    transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=callbacks).train()
    wandb.finish()

    with wandb.init(id="sb3", sync_tensorboard=True):
        model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, tensorboard_log="board")
        model.learn(640, sb3.LeakWatchCallback(send_to="wandb"))
        model.logger.close()
    """
    program = run(script(source))
    assert "cannot send" not in program.output and "nothing was sent" not in program.output
    stored, offline = mlflow_runs(database), wandb_runs(Path("wandb"))
    assert stored.keys() == {"plain", "callback", "trainer"} == offline.keys() - {"sb3"}
    for name, each in stored.items():
        assert each["status"] == "FINISHED" and "finished after" in each["file"], name
        assert len(each["metrics"]["loss"]) == 30 > len(each["metrics"]["leakwatch/rss"]) > 1
        assert max(step for step, _ in each["metrics"]["leakwatch/rss"]) <= 30
    for name, each in offline.items():
        assert {key for row in each["rows"] for key in row if "leakwatch" in key} == CURVES, name
        assert all(programs_part(row).keys() > {"_step"} for row in each["rows"])
        assert ("finished after" in each["summary"][DIAGNOSIS]) == (name != "plain"), name
    assert sum("leakwatch/rss" in row for row in offline["sb3"]["rows"]) == 10
