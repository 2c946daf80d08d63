"""Connects the view to the terminal, and reads reports in a thread."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from leakwatch.outputs.live_view.screen import screen_lines
from leakwatch.outputs.live_view.tree import Tree
from leakwatch.report import Report
from leakwatch.support import clock

READ_SECONDS = 0.5
# Ages are shown in whole seconds.
REDRAW_SECONDS = 1.0


def show_live(title: str, read: Callable[[], Report], ask_now: Callable[[], None]) -> None:
    """Shows what `read` returns until the user quits. Both functions are called in one thread."""
    app = LiveView(title, read, ask_now)
    # With the mouse left to the terminal, a name can be selected and copied.
    if error := app.run(mouse=False):
        raise error


@dataclass
class NewReading(Message):
    report: Report | None
    problem: str


class Lines(Widget):
    """Fills the screen, and sends the terminal only the lines that have changed."""

    DEFAULT_CSS = "Lines { height: 100%; color: ansi_default; background: ansi_default; }"

    def __init__(self, on_resize: Callable[[], None]) -> None:
        super().__init__()
        self.lines: list[Text] = []
        self._after_resize = on_resize

    def on_resize(self) -> None:
        self._after_resize()

    def show(self, lines: list[Text]) -> None:
        before, self.lines = self.lines, lines
        for y, line in enumerate(lines):
            if before[y : y + 1] != [line]:
                self.refresh(Region(0, y, self.size.width, 1))

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else Text()
        # Textual's filter for NO_COLOR needs every segment to have a style.
        segments = [Segment(it.text, it.style or Style()) for it in line.render(self.app.console)]
        return Strip(segments).adjust_cell_length(self.size.width, Style())


class LiveView(App[Exception]):
    """Its result is the error that stopped the reading, if there was one."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,escape,ctrl+c", "quit", priority=True),
        Binding("ctrl+z", "suspend_process"),
    ]

    def __init__(self, title: str, read: Callable[[], Report], ask_now: Callable[[], None]) -> None:
        super().__init__(ansi_color=True)
        self._run_title, self._read, self._ask_now = title, read, ask_now
        self._tree = Tree(clock.timestamp())
        self._lines = Lines(self._draw)
        self._should_ask, self._has_quit = threading.Event(), threading.Event()

    def compose(self) -> ComposeResult:
        yield self._lines

    def on_mount(self) -> None:
        # A daemon, so that a read from a disk that hangs cannot keep the user from quitting.
        threading.Thread(target=self._keep_reading, name="leakwatch-top", daemon=True).start()
        self.set_interval(REDRAW_SECONDS, self._draw)
        # After Ctrl-Z the screen is blank, so the lines that have not changed are needed too.
        self.app_resume_signal.subscribe(self, lambda _: self._lines.refresh())
        for number in (signal.SIGINT, signal.SIGTERM):  # restore the terminal then too
            asyncio.get_running_loop().add_signal_handler(number, self.exit)

    def on_unmount(self) -> None:
        self._has_quit.set()

    def on_new_reading(self, reading: NewReading) -> None:
        self._tree.problem = reading.problem
        if reading.report:
            self._tree.update(reading.report)
        self._draw()

    def on_key(self, event: events.Key) -> None:
        tree = self._tree
        match event.key:
            case "up" | "k":
                tree.move(-1)
            case "down" | "j":
                tree.move(1)
            case "pageup":
                tree.move(-tree.height)
            case "pagedown":
                tree.move(tree.height)
            case "home" | "g":
                tree.move(-len(tree.rows))
            case "end" | "G":
                tree.move(len(tree.rows))
            case "right" | "l":
                tree.open()
            case "left" | "h":
                tree.close()
            case "enter" | "space":
                tree.toggle()
            case "s":
                tree.next_sort()
            case "r":
                tree.is_asking = True
                self._should_ask.set()
        self._draw()

    def _draw(self) -> None:
        width, height = self._lines.size
        self._lines.show(
            screen_lines(self._run_title, self._tree, width, height, clock.timestamp())
        )

    def _keep_reading(self) -> None:
        last = None
        try:
            while not self._has_quit.is_set():
                if (reading := self._read_once()) != last:
                    last = reading
                    self.post_message(NewReading(*reading))
                self._should_ask.wait(READ_SECONDS)
        except Exception as error:  # noqa: BLE001 (`show_live` raises it again)
            self.call_later(self.exit, error)

    def _read_once(self) -> tuple[Report | None, str]:
        try:
            if self._should_ask.is_set():
                self._should_ask.clear()
                self._ask_now()
            return self._read(), ""
        except (OSError, ValueError) as error:
            return None, f"cannot reach the run: {error}"
