"""Installs each case's releases in a folder of their own, to go in front of the environment."""

import importlib.metadata
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.wild.scoring import is_same_release

ROOT = Path(__file__).parents[2] / ".venv-wild"


@dataclass(frozen=True)
class Release:
    folder: Path
    package: str
    version: str
    beside: tuple[str, ...]

    @classmethod
    def of(cls, case, is_fixed):
        version, beside = case.faulty, case.beside
        if is_fixed and case.fixed:
            version = case.fixed
            beside = beside if case.beside_fixed is None else case.beside_fixed
        return cls(
            ROOT / f"{case.command}-{version}" / "site-packages", case.package, version, beside
        )

    @property
    def requirements(self):
        """Without the package if the environment has that very release, as it may have of torch."""
        is_there = any(
            is_same_release(each.name, each.version, self.package, self.version)
            for each in importlib.metadata.distributions(name=self.package)
        )
        return [*([] if is_there else [f"{self.package}=={self.version}"]), *self.beside]

    @property
    def is_installed(self):
        return self._receipt.exists() and self._receipt.read_text().split() == self.requirements

    @property
    def files(self):
        path = [str(self.folder), *sys.path]
        found = next(iter(importlib.metadata.distributions(name=self.package, path=path)))
        return {str(Path(found.locate_file(each)).resolve()) for each in found.files}

    @property
    def _receipt(self):
        return self.folder.parent / "requirements.txt"

    def install(self):
        if self.is_installed:
            return
        shutil.rmtree(self.folder.parent, ignore_errors=True)
        self.folder.mkdir(parents=True)
        if self.requirements:
            print("installing", *self.requirements, flush=True)
            pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "-q"]
            options = ["--no-deps", "--target", self.folder]
            subprocess.run([*pip, *options, *self.requirements], check=True)
        self._receipt.write_text("\n".join(self.requirements))
