"""The programs, each with its right answer. None has a leak."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.suite import ROOT
from benchmarks.wild.releases import Release

FOLDER = Path(__file__).resolve().parent / "programs"
RELEASES = ROOT / ".venv-healthy"


@dataclass(frozen=True)
class Program:
    name: str
    package: str
    version: str
    why_healthy: str
    beside: tuple[str, ...] = ()  # what it needs that the environment lacks
    verdicts: tuple[str, ...] = ("stable", "bounded")  # those that are right at the end
    folder: Path = FOLDER

    @property
    def script(self):
        return self.folder / f"{self.name}.py"

    @property
    def release(self):
        folder = RELEASES / f"{self.package}-{self.version}" / "site-packages"
        return Release(folder, self.package, self.version, self.beside)


PROGRAMS = (
    Program(
        "skorch_classifier",
        "skorch",
        "1.4.0",
        "Only the history grows, by a small dict for each batch, and each new net starts its own.",
        beside=("tabulate==0.10.0",),
    ),
    Program(
        "river_drift",
        "river",
        "0.27.0",
        "The forest's trees have a greatest depth, and are replaced when the stream drifts.",
    ),
    Program(
        "implicit_recommender",
        "implicit",
        "0.7.3",
        "Each model of the search replaces the last, and only the best one's file is kept.",
    ),
    Program(
        "pyro_vae",
        "pyro-ppl",
        "1.9.2",
        "Each step's traces are dropped, and two numbers are kept for each epoch.",
        beside=("pyro-api==0.1.2",),
    ),
    Program(
        "geometric_graphs",
        "torch-geometric",
        "2.8.1",
        "Batches differ in size, but none is kept, and the best weights replace the last best.",
        beside=("xxhash==4.1.0",),
    ),
    Program(
        "pymoo_fronts",
        "pymoo",
        "0.6.2",
        "The population has a fixed size, and one number is kept for every tenth generation.",
        beside=(
            *("about-time==4.2.1", "alive-progress==3.3.0", "autograd==1.9.1", "cma==4.6.0"),
            *("Deprecated==1.3.1", "graphemeu==0.7.2", "moocore==0.3.2"),
        ),
    ),
)
