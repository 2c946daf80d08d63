"""Checks for a test suite: repeat a call, and fail if memory grows with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from leakwatch.checks import envs
from leakwatch.checks.checker import Checker
from leakwatch.report import Report
from leakwatch.settings import Options, Settings, count_of_seconds, is_on

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check_env(
    env: str | Callable[..., Any],
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    seconds: float = Checker.SECONDS,
    raise_on_leak: bool = True,
    **settings: Unpack[Options],
) -> Report:
    """Repeats an env's `reset`, `step`, `render`, and making and closing, each for `seconds`.

    `env` is a gymnasium or gym id, "module:EnvId", "module:factory" or a factory. A leak raises
    AssertionError with its diagnosis. Files are written only if `log_dir` is set.
    """
    if not isinstance(env_kwargs, Mapping | None):
        raise TypeError(f"leakwatch: env_kwargs must be a dict, not {type(env_kwargs).__name__}")
    raises = is_on("raise_on_leak", raise_on_leak or False)
    return _raise_if_leaking(
        envs.check_env(env, env_kwargs or {}, _checker(settings, seconds)), raises
    )


def check_callable(
    function: Callable[[], object],
    *,
    seconds: float = Checker.SECONDS,
    raise_on_leak: bool = True,
    **settings: Unpack[Options],
) -> Report:
    """As `check_env`, for any function that takes no arguments."""
    if not callable(function):
        raise TypeError(
            f"leakwatch: give the function itself, not what it returns: {type(function).__name__} "
            "cannot be called"
        )
    raises, checker = is_on("raise_on_leak", raise_on_leak or False), _checker(settings, seconds)
    checker.check(getattr(function, "__name__", type(function).__name__), function)
    return _raise_if_leaking(checker.finish(), raises)


def _checker(options: Options, seconds: float) -> Checker:
    settings = Settings.read(options)
    return Checker(settings, count_of_seconds(seconds), settings.log_dir)


def _raise_if_leaking(report: Report, raise_on_leak: bool) -> Report:
    if raise_on_leak and report.verdict == "leak":
        raise AssertionError(str(report))
    return report
