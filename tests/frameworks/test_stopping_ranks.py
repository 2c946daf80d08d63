"""When one rank comes near its limit, all stop at the same step."""

from tests.programs import run

# The ranks are forked, so that the frameworks are imported only once.
PROGRAM = """
    import multiprocessing, os, sys
    import lightning, torch
    from lightning.pytorch.demos.boring_classes import BoringModel
    from transformers import Trainer, TrainingArguments
    import leakwatch.lightning, leakwatch.transformers

    def nearing_the_limit(model, watch):
        calls = []
        def count(*_):
            calls.append(None)
            if len(calls) == 3 and os.environ["RANK"] == "1":
                watch._watch.hear_limit_is_imminent(is_across_steps=True)
        next(model.children()).register_forward_hook(count)
        return model

    def with_lightning():
        watch = leakwatch.lightning.LeakWatchCallback(stop_before_limit=True)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", min_epochs=2, max_epochs=2,
            limit_val_batches=0, callbacks=[watch], enable_progress_bar=False,
        )
        trainer.fit(nearing_the_limit(BoringModel(), watch))
        return trainer.global_step

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    def with_trainer():
        watch = leakwatch.transformers.LeakWatchCallback(stop_before_limit=True)
        model = nearing_the_limit(Model(torch.nn.Linear(1, 1)), watch)
        arguments = TrainingArguments(
            "out", max_steps=50, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True
        )
        rows = [{"x": torch.ones(1)}] * 64
        return Trainer(model, arguments, train_dataset=rows, callbacks=[watch]).train().global_step

    def rank(number):
        os.environ.update(
            RANK=number, LOCAL_RANK=number, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2",
            MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1],
        )
        os.write(1, f"rank {number} made {with_lightning()} and {with_trainer()} steps".encode())

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[n]) for n in "01"]
    [each.start() for each in ranks], [each.join() for each in ranks]
"""


def test_in_lightning_and_in_trainer(unused_port, tmp_path):
    output = run(PROGRAM, unused_port).output
    assert all(f"rank {rank} made 4 and 3 steps" in output for rank in (0, 1)), output
    assert len(list(tmp_path.glob("lightning_logs/*/checkpoints/*step=4.ckpt"))) == 1
    assert (tmp_path / "out" / "checkpoint-3" / "trainer_state.json").exists()
