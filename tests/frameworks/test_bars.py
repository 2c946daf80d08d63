"""Messages beside the progress bars that training really has."""

import pytest

from tests.programs import write
from tests.terminal import lines_of

BARS = """
    import contextlib, logging, os, sys, warnings
    from rich.progress import Progress
    from tqdm import tqdm
    from tqdm.rich import tqdm as rich_tqdm
    from leakwatch.support.messages import say, wait_for_messages
    warnings.simplefilter("ignore")

    def plain(tell, **options):
        for step in tqdm(range(2), mininterval=0, **options):
            step and tell()
    def on_stdout(tell):
        plain(tell, file=sys.stdout)
    def nested(tell):
        for _ in tqdm(range(1), "an epoch", mininterval=0):
            plain(tell, leave=False)
    def of_sb3(tell):
        with rich_tqdm(total=2) as bar:
            tell(), bar.update(2)
    def three_rows(tell):
        with Progress(auto_refresh=False) as bars:
            for name in ("train", "validate", "test"):
                bars.add_task(name)
            bars.refresh(), tell(), bars.refresh()
    def of_keras(tell):
        bar = keras.utils.Progbar(2, interval=0)
        bar.update(1), tell(), bar.update(2)

    bars = [plain, on_stdout, nested, of_sb3, three_rows]
    if "keras" in sys.argv:
        import keras
        bars.append(of_keras)

    def here():
        say(logging.INFO, f"leak {bar.__name__} {way}\\n  at {bar.__name__} {way}")
        wait_for_messages()
    def in_another_process():
        sys.stdout.flush()
        if not os.fork():
            sys.stderr = sys.__stderr__
            here(), os._exit(0)
        os.wait()

    for way, tell in [("alone", here), ("rank", in_another_process), ("logging", here)]:
        if way == "logging":
            logging.basicConfig(format="%(message)s", force=True)
        for bar in bars:
            bar(tell)
"""


@pytest.mark.parametrize(("where", "more"), [("terminal", ["keras"]), ("file", []), ("pipe", [])])
def test_each_message_is_whole_and_each_bar_ends(where, more):
    lines = lines_of([write(BARS), *more], where, KERAS_BACKEND="jax")
    bars = ["plain", "on_stdout", "nested", "of_sb3", "three_rows", *(f"of_{it}" for it in more)]
    for way in ("alone", "rank", "logging"):
        for bar in bars:
            assert lines[lines.index(f"leak {bar} {way}") + 1] == f"  at {bar} {way}"
    assert sum("2/2" in line and "100%" in line for line in lines) >= 3 * 3
