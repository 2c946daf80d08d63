"""A message begins a line of its own, and leaves no blank one where that can be known."""

import pytest

from tests.programs import write
from tests.terminal import lines_of

PLACES = ["terminal", "file", "pipe"]
SAYS = """
import logging, os, sys
from leakwatch.support.messages import say, wait_for_messages
def tell(text, level=logging.WARNING):
    say(level, text), wait_for_messages()
"""


@pytest.mark.parametrize("where", PLACES)
def test_a_plain_log_gets_no_blank_lines(where):
    program = write(
        SAYS + "tell('one', logging.INFO), print('step', flush=True), tell('two', logging.INFO)"
    )
    assert lines_of([program], where) == ["one", "step", "two"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    "setup", ["", "logging.basicConfig(format='%(message)s', stream=sys.stdout)"]
)
def test_another_process_keeps_its_unfinished_line(where, setup):
    program = write(SAYS + f"{setup}\nos.system('printf 50%%'), tell('leak'), print('next')")
    assert [line for line in lines_of([program], where) if line] == ["50%", "leak", "next"]


def test_a_warning_outlasts_a_display_that_erases_three_rows():
    program = write(SAYS + r"tell('leak'), os.write(1, b'\r\33[2K\33[A\33[2K\33[A\33[2Kbar\n')")
    assert lines_of([program], "terminal") == ["leak", "bar"]


def test_the_programs_handlers_are_left_as_they_were():
    program = write(SAYS + """
console, file = logging.StreamHandler(), logging.FileHandler("own.log")
logging.basicConfig(handlers=[console, file], format="%(message)s")
before = dict(vars(console))
os.system("printf 50%%"), tell("leak"), logging.warning("its own")
print(vars(console) == before, repr(open("own.log").read()))
""")  # fmt: skip
    assert lines_of([program], "file") == ["50%", "leak", "its own", r"True 'leak\nits own\n'"]


def test_a_stream_with_only_write_and_flush_gets_the_message():
    program = write(SAYS + """
class Tee:
    write, flush = sys.stdout.write, sys.stdout.flush
sys.stderr = Tee()
print("50%", end=""), tell("leak")
""")  # fmt: skip
    assert lines_of([program], "pipe") == ["50%", "leak"]


@pytest.mark.parametrize("where", PLACES)
def test_the_last_words_on_a_killed_program_leave_its_bar(where):
    program = write("""
        import os, time
        while not os.path.exists("logs/history.jsonl"):
            time.sleep(0.05)
        os.write(2, b"\\r50%")
        os.kill(os.getpid(), 9)
    """)
    lines = lines_of(["-m", "leakwatch", "run", "--log-dir", "logs", program], where)
    assert any(line.startswith("leakwatch: killed by signal 9") for line in lines), lines
    assert any("50%" in line for line in lines)
