"""Where the `leakwatch` command starts."""

import os
import sys


def main() -> None:
    try:
        from leakwatch import cli
    except Exception as error:  # noqa: BLE001 - a broken install must not keep a job from running
        from leakwatch.startup.unwatched import fail, run_without_click

        if sys.argv[1:2] == ["run"]:
            run_without_click(sys.argv[2:], error)
        fail(f"the installation is broken: {type(error).__name__}: {error}")
    cli.main(prog_name="leakwatch")


if __name__ == "__main__":
    # `python -m` puts the user's folder first, where a `resource.py` of theirs would hide the standard one.
    if os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], os.curdir):
        sys.path.append(sys.path.pop(0))
    main()
