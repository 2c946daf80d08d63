from tests.programs import start

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")


def test_ranks_write_apart_and_share_one_report(unused_port):
    source = """
        import os, time, leakwatch
        kept = []
        with leakwatch.LeakWatch() as watch:
            while True:
                kept.append(os.urandom(40_000 * int(os.environ["RANK"])))
                watch.step(), time.sleep(0.02)
    """
    with start(source, launcher=(*TORCHRUN, f"--master-port={unused_port}")) as program:
        report = program.until_leak()
    assert [each["name"] for each in report["processes"]] == ["rank 0 main", "rank 1 main"]
    assert [(each["process"], each["holder"]) for each in report["findings"]] == [
        ("rank 1 main", "kept")
    ]
    assert [len(list(program.folder.glob(f"rank-{rank}/events.*"))) for rank in (0, 1)] == [1, 1]
