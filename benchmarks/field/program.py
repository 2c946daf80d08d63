"""What the catalog says of one training program."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plant:
    """One line, to go after the line that has `anchor` and at its depth."""

    file: str  # a path that starts with the package's name, or the driver's file name
    anchor: str
    line: str
    container: str


@dataclass(frozen=True)
class Program:
    name: str
    # What follows `python`. {data} is its generated data, and {bin} its environment's scripts.
    command: str
    # A pattern that its output first matches when it is training.
    training: str
    environment: str = ".venv-field"
    data: str | None = None  # a script in `data/`
    source: str | None = None  # a package that runs from a source folder, not from site-packages
    callback: str | None = None  # the arguments that add leakwatch's callback
    plant: Plant | None = None

    @property
    def driver(self):
        """The file in `drivers/`, or None for a program that a package ships."""
        first = self.command.split()[0]
        return None if first.startswith(("-m", "{bin}")) else first

    @property
    def origin(self):
        return "driver" if self.driver else "shipped"
