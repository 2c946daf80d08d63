"""What leakwatch knows of a library stays in one place, so that the rest works for any library.

Code may name a library only in `libraries/`, in an adapter, or in a file or folder that is named
after that library. Other files may use what they import from those. Comments, docstrings and
sentences for the user may name any library.
"""

import ast
import re
from functools import cache

import pytest

from leakwatch.libraries import LIBRARIES
from tests.programs import ROOT

PACKAGE = ROOT / "leakwatch"
# An adapter may name any library, since a framework has others beneath it.
ADAPTERS = {"keras.py", "lightning.py", "rllib.py", "sb3.py", "transformers.py"}
ADAPTERS |= {
    "checks/envs.py",
    "checks/object_sizes.py",
}  # the checks' own, to gymnasium and pympler
# Each library, with the other words that name it or a part of it.
NAMES = {library.package.lower(): "" for library in LIBRARIES} | {
    "accelerate": "",
    "deepspeed": "",
    "gymnasium": "gym",
    "huggingface_hub": "huggingface",
    "jax": "jaxlib",
    "lightning": "",
    "mlflow": "",
    "numpy": "multiarray",
    "ray": "raylet rllib plasma",
    "stable_baselines3": "sb3",
    "tensorboard": "tfevents",
    "tensorflow": "autograph",
    "torch": "pytorch torchrun torchelastic libtorch libc10 c10",
    "wandb": "",
}
# Other files that are one library's own: CUDA is reached through torch, and the heap's copy reads
# NumPy's arrays as it reads Python's own types. The live view draws with Rich. W&B can sync TensorBoard.
HOMES = {"torch": "/cuda_", "numpy": "probes/heap/", "rich": "outputs/live_view/"}
HOMES |= {"tensorboard": "trackers/wandb_"}
LEAST_WORDS_IN_A_SENTENCE = 4
LIBRARY_OF = {name: library for library, more in NAMES.items() for name in (library, *more.split())}
A_NAME = re.compile(rf"(?<![a-z])({'|'.join(LIBRARY_OF)})(?![a-z])")


@cache
def libraries_in(text):
    """As whole words, in snake case or camel case."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", text)
    return {LIBRARY_OF[name] for name in A_NAME.findall(f"{text} {words}".lower())}


def is_allowed(library, file):
    is_named_after_it = library in libraries_in(file) or HOMES.get(library, "\0") in file
    return file.startswith("libraries/") or file in ADAPTERS or is_named_after_it


def texts_of(tree):
    """Each identifier and literal with its line, except docstrings and what we import from ourselves."""
    nodes = list(ast.walk(tree))
    ours = [
        it for it in nodes if isinstance(it, ast.ImportFrom) and it.module.startswith("leakwatch")
    ]
    aliases = [alias for statement in ours for alias in statement.names]
    imported = {alias.asname or alias.name for alias in aliases}
    statements = [it.value for it in nodes if isinstance(it, ast.Expr)]
    skipped = {*ours, *aliases, *(it for it in statements if isinstance(it, ast.Constant))}
    for node in nodes:
        match node:
            case ast.Name(name) if name in imported:
                continue
            case ast.Attribute(ast.Name(name)) if name in imported and libraries_in(name):
                continue  # a member of that library's own module
        for value in () if node in skipped else vars(node).values():
            text = value.decode("latin-1") if isinstance(value, bytes) else value
            if isinstance(text, str) and libraries_in(text) and not is_a_sentence(text):
                yield node.lineno, text


def is_a_sentence(text):
    return len(re.findall(r"(?<!\S)[A-Za-z']+[.,:]?(?!\S)", text)) >= LEAST_WORDS_IN_A_SENTENCE


def misplaced(file, source):
    return sorted(
        {
            f"{file}:{line} names {library}"
            for line, text in texts_of(ast.parse(source))
            for library in libraries_in(text)
            if not is_allowed(library, file)
        }
    )


def test_no_code_names_a_library_outside_its_own_files():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    assert files.keys() >= ADAPTERS
    assert [it for file, path in files.items() for it in misplaced(file, path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch",
        "from torch.utils import data",
        "sys.modules.get('torch.compiler')",
        "def read_torch_limit(): pass",
        "class TorchReader: pass",
        "read(torch_share=1)",
        "PATTERN = rb'libc10_cuda'",
        "from leakwatch.probes import counters\ncounters.TORCH",
    ],
)
def test_a_name_is_found_in_any_kind_of_code(source):
    assert misplaced("process/steps.py", source)
    assert misplaced("probes/jax_arrays.py", source)
    assert not misplaced("probes/torch_loaders.py", source)


@pytest.mark.parametrize(
    "source",
    [
        '"""As torch does."""  # and JAX',
        "NOTE = 'Memory that torch has allocated gets no line.'",
        "from leakwatch.probes import torch_loaders\ntorch_loaders.is_torch_loaded()",
        "arrays = betray = 1",
    ],
)
def test_prose_and_calls_into_a_librarys_own_file_are_allowed(source):
    assert not misplaced("process/steps.py", source)


def test_every_file_in_libraries_is_in_the_list():
    files = (PACKAGE / "libraries").glob("*.py")
    described = {file.stem for file in files if "\nLIBRARY = " in file.read_text()}
    assert described == {library.package.lower() for library in LIBRARIES}
