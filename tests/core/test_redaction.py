"""Secrets in the user's text reach no output. All of these are made up."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from leakwatch.cli import main
from leakwatch.redaction import masked, masked_source
from tests.programs import run


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://ann:s3@cret@db/runs", "postgres://ann:***@db/runs"),
        ("https://host/data?token=abc&page=2", "https://host/data?token=***&page=2"),
        ("Server=db;Password=hunter2;", "Server=db;Password=***;"),
        ("Bearer abcdefgh12", "Bearer ***"),
        ("hf_MadeUpForThisTest", "***"),
        ("a1b2c3d4e5f6a7b8c9d0e1f2", "***"),
        *(
            (plain, plain)
            for plain in ("episode_1207", "tokens", "model.layers.0.self_attn.k_proj")
        ),
    ],
)
def test_a_key(text, shown):
    assert masked(text) == shown


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('login("ann", "letmein")', 'login("***", "***")'),
        ('config["password"] = "plain"', 'config["password"] = "***"'),
        ("connect(host, 'xK9#pw!')", "connect(host, '***')"),
        ("go()  # the password is hunter2", "go()  # ***"),
        ("  password: hunter2", "  password: ***"),
        *(
            (plain, plain)
            for plain in (
                'self.debug["trace"][self.t] = np.tile(observation, 256)',
                "rows.sort(key=len)",
                'env = gym.make("CartPole-v1")',
                "token = next(tokens)",
            )
        ),
    ],
)
def test_a_source_line(line, shown):
    assert masked_source(line) == shown


def test_no_output_of_a_real_leak_has_the_secrets_on_its_line_near_it_or_in_its_key():
    program = run("""
        import os, time, leakwatch
        pools = {"postgres://ann:InTheKey7@db/runs": []}
        (rows,) = pools.values()
        del rows
        with leakwatch.LeakWatch() as watch:
            while watch.report.verdict != "leak":
                password = "NearTheLine"
                [*pools.values()][0].append(os.urandom(40_000)), dict(api_key="OnTheLine")
                time.sleep(0.02)
        print(watch.report, watch.report._repr_html_())
    """)
    assert CliRunner().invoke(main, ["report", "logs", "--html"]).exit_code == 0
    assert "ann:***@db" in program.report["findings"][0]["holder"]
    assert "password = " in Path("logs/report.html").read_text()
    written = b"".join(each.read_bytes() for each in program.folder.iterdir())
    assert [each for each in (b"InTheKey", b"NearTheLine", b"OnTheLine") if each in written] == []
