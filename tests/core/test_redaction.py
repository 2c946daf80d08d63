"""Secrets in the user's text reach no output, and ordinary code does. All of these are made up."""

import json
import string
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from leakwatch.cli import main
from leakwatch.support.masking import masked, masked_source
from tests.programs import run

STYLES = [
    "_".join,
    "".join,
    lambda words: "_".join(words).upper(),
    lambda words: "".join(words).upper(),
    lambda words: words[0] + "".join(word.title() for word in words[1:]),
]
SECRET_NAMES = [
    "password", "pg password", "db passwd", "db pass", "pwd", "token", "access token", "hf token",
    "my token", "api key", "wandb api key", "openai key", "client secret", "secret key base",
    "aws secret access key", "credentials", "authorization", "private key", "passphrase", "cookie",
]  # fmt: skip
names = st.builds(
    lambda style, name: style(name.split()), st.sampled_from(STYLES), st.sampled_from(SECRET_NAMES)
)
# Plain words are the hardest: nothing but the name tells that they are secrets.
values = st.text(string.ascii_lowercase + "_/.7Q", max_size=9).map("sunshine{}".format)

IN_TEXT = [
    "NAME=VALUE", "a=1;NAME=VALUE;b=2", "https://host/?a=1&NAME=VALUE", "NAME = VALUE",
    "NAME=a,VALUE", "a=1%26NAME%3DVALUE", "NAME: VALUE", "a: 1\nNAME: |\n  VALUE", "NAME: 'a VALUE'",
    "X-NAME: Token VALUE", "train --NAME VALUE", "train --NAME=VALUE", "train --NAME 'a VALUE'",
    "env NAME=VALUE psql", '{"NAME": "VALUE"}', '{"NAME":"a\\"VALUE"}', "{'NAME': b'VALUE'}",
    '{"NAME": ["a", "VALUE"]}', "['--NAME', 'VALUE']", "(('NAME', 'VALUE'),)", "cfg['NAME']='VALUE'",
    "Config(NAME='VALUE')", "<NAME>VALUE</NAME>", '{"NAME": "VALUE', "key=a:NAME=VALUE",
]  # fmt: skip
IN_SOURCE = [
    'NAME = "VALUE"', "self.NAME = rb'VALUE'", 'NAME = """VALUE"""', 'NAME = f"VALUE{n}"',
    'NAME: str = "VALUE"', 'NAME: dict[str, int] | None = "VALUE"', 'NAME += "VALUE"',
    'cfg["NAME"] = "VALUE"', 'cfg["a"]["NAME"] = ("a" "VALUE")', 'f(a, NAME="VALUE", b=1)',
    'a=1, NAME="VALUE",', '{"a": 1, "NAME": "VALUE"}', '"NAME": "VALUE",', 'a, NAME = "a", "VALUE"',
    'NAME, a = "VALUE", 1', 'os.environ.setdefault("NAME", "VALUE")', 'getenv("NAME", "VALUE")',
    'os.getenv("NAME", default="VALUE")', 'a = environ.get("NAME") or "VALUE"',
    'NAME = os.getenv("A", "VALUE")', 'NAME = a if a else "VALUE"', 'NAME = SecretStr("VALUE")',
    'if NAME == "VALUE":', 'if "VALUE" != user.NAME:', 'assert NAME.strip() == "VALUE"',
    'if cfg["NAME"] == "VALUE":', 'if (NAME := "VALUE"):', 'def f(a, NAME: str = "VALUE"):',
    'add_argument("--NAME", type=str, default="VALUE")', 'run(["a", "--NAME", "VALUE"])',
    'system("a --NAME VALUE")', 'set_NAME("VALUE")', 'go()  # NAME = "VALUE"', 'NAME = "VALUE',
    'loads("{\\"NAME\\": \\"VALUE\\"}")', 'load("a: 1\\nNAME: VALUE")', "  NAME: VALUE",
    "export NAME=VALUE", "  --NAME VALUE \\", 'a = {"NAME": "Bearer " + "VALUE"}',
]  # fmt: skip


def filled(form, name, value):
    return form.replace("NAME", name).replace("VALUE", value)


@pytest.mark.parametrize("form", IN_TEXT)
@given(names, values, st.lists(st.sampled_from([json.dumps, repr]), max_size=2))
def test_a_named_secret_in_text_however_often_it_was_quoted(form, name, value, quotings):
    text = filled(form, name, value)
    for quote in quotings:
        text = quote(text)
    assert "sunshine" not in masked(text)


@pytest.mark.parametrize("form", IN_SOURCE)
@given(names, values)
def test_a_named_secret_in_source(form, name, value):
    assert "sunshine" not in masked_source(filled(form, name, value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://ann:s3@cret@db/runs", "postgres://ann:***@db/runs"),
        ("https://host/data?token=abcd&page=2", "https://host/data?token=***&page=2"),
        ("Server=db;Password=hunter2;", "Server=db;Password=***;"),
        ('{"apiKey": "a b", "model": "gpt2"}', '{"apiKey": "***", "model": "gpt2"}'),
        ("curl -u ann:letmein host", "curl -u ann:*** host"),
        ("Bearer abcdefgh12", "Bearer ***"),
        (r"token: |\n  sunshine", r"token: |\n  ***"),
        ("hf_MadeUpForThisTest", "***"),
        ("a1b2c3d4e5f6a7b8c9d0e1f2", "***"),
        *(
            (plain, plain)
            for plain in (
                "episode_1207", "tokens", "model.layers.0.self_attn.k_proj", "pad_token=[PAD]",
                "--max-tokens 512 --token-file /run/hf", "Wav2Vec2ForSequenceClassification",
                "hf_model_v2", "basic training", "password authentication failed",
            )
        ),
    ],
)  # fmt: skip
def test_a_key(text, shown):
    assert masked(text) == shown


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('login("ann", "letmein")', 'login("***", "***")'),
        ('wandb.login(key="letmein")', 'wandb.login(key="***")'),
        ('config["password"] = "plain"', 'config["password"] = "***"'),
        ('load("org/gpt-2", token="plain", mode="a")', 'load("org/gpt-2", token="***", mode="a")'),
        ('token="plain", split="train",', 'token="***", split="train",'),
        ('api_key = getenv("MY_KEY", "plain")', 'api_key = getenv("MY_KEY", "***")'),
        ('Client(key="x81-77ab")', 'Client(key="***")'),
        ("password = 481516", "password = ***"),
        ("connect(host, 'xK9#pw!')", "connect(host, '***')"),
        ("go()  # the password is hunter2", "go()  # ***"),
        ("  password: hunter2", "  password: ***"),
    ],
)
def test_only_the_secret_on_a_line_is_masked(line, shown):
    assert masked_source(line) == shown


@pytest.mark.parametrize(
    "line",
    [
        'self.debug["trace"][self.t] = np.tile(observation, 256)',
        "rows.sort(key=len)",
        'env = gym.make("CartPole-v1")',
        "token = next(tokens)",
        "token = best",
        "token: torch.Tensor",
        'token = torch.empty(n, device="cuda")',
        'token = logits.argmax(-1).to("cuda:0")  # the next token',
        'token = tokenizer("a photo of a cat", padding="longest", return_tensors="pt")',
        'kept.append(np.ones(500_000).astype("float32"))',
        'generate(max_tokens=512, pad_token="[PAD]", eos_token="END", mode="greedy")',
        'if token == "<|endoftext|>" and mode == "train":',
        'model = load("meta-llama/Llama-3.1-8B-Instruct", token=os.environ["HF_TOKEN"])',
        'headers = {"Accept": "application/json", "token": token}',
        'np.save(f"/data/run_3/{step:06d}.npy", batch[key], "%s: %.3f", "mAP@50")',
        'image = Field(key="pixels", password_file="/run/db")',
        'print(f"token={token} key: {key!r}")',
    ],
)
def test_ordinary_code_is_shown_as_written(line):
    assert masked_source(line) == line


@pytest.mark.parametrize(
    "source",
    [
        'API_KEY = (\n    "sunshine"\n    "sunshine"\n)\n',
        'password = \\\n    "sunshine"\n',
        'PRIVATE_KEY = """\n' + "sunshine\n" * 40 + '"""\n',
        "CONFIG = '''\n" + "a: it's\n" * 40 + "token:\n  sunshine\n'''\n",
        'os.environ.setdefault(\n    "HF_TOKEN",\n    "sunshine",\n)\n',
    ],
    ids=lambda source: source[:8],
)
def test_a_secret_whose_name_is_on_an_earlier_line(source):
    from leakwatch.support.masking import masked_lines

    lines = f'{source}go("on")\n'.splitlines(keepends=True)
    shown = [masked_lines(lines, n, n)[0] for n in range(1, len(lines) + 1)]
    assert "sunshine" not in "".join(shown)
    assert shown[-1] == 'go("on")'


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"\"'\\\n #=:,()[]{}a", '"""', "token", "password", "://", "@"])))
def test_any_text_keeps_its_lines(pieces):
    from leakwatch.support.masking import masked_lines

    text = "".join(pieces)
    lines = text.splitlines(keepends=True)
    assert len(masked_lines(lines, 1, len(lines))) == len(lines)
    assert masked(text).count("\n") == masked_source(text).count("\n") == text.count("\n")


@pytest.mark.fast_clock
def test_no_output_of_a_real_leak_has_the_secrets_on_its_line_near_it_or_in_its_keys():
    program = run("""
        import json, os, tests.fast_time as time, leakwatch
        rows = []
        request = json.dumps({"apiKey": "InJson" + "x" * 40})
        pools = {"postgres://ann:InTheKey7@db/runs": {request: {("PGPASSWORD", "InAPair"): rows}}}
        last = lambda outer: last(*outer.values()) if isinstance(outer, dict) else outer
        del rows
        with leakwatch.LeakWatch() as watch:
            while watch.report.verdict != "leak":
                accessToken = (
                    "NearTheLine")
                last(pools).append(os.urandom(40_000)), dict(apiKey="OnTheLine", dtype="float32")
                watch.step()
                time.sleep(0.02)
        print(watch.report, watch.report._repr_html_())
    """)
    assert CliRunner().invoke(main, ["report", "logs", "--html"]).exit_code == 0
    finding = program.report["findings"][0]
    assert all(each in finding["holder"] for each in ("ann:***@db", "apiKey", "PGPASSWORD"))
    assert 'dtype="float32"' in finding["sites"][0]["source"]
    assert "accessToken = " in Path("logs/report.html").read_text()
    written = b"".join(each.read_bytes() for each in program.folder.iterdir())
    secrets = b"InTheKey", b"InJson", b"InAPair", b"NearTheLine", b"OnTheLine"
    assert [each for each in secrets if each in written] == []
