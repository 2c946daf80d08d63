"""The tracer for JAX, which keeps a traceback with each of its arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, starmap, tee
from operator import attrgetter, methodcaller
from typing import Any, cast

from leakwatch.model.readings import IMPORTING, Line, Pool, Sample, Source
from leakwatch.probes import code
from leakwatch.probes.heap.one_hold import in_one_hold
from leakwatch.probes.tracer import Origin, main_origin
from leakwatch.report import Frame

_Row = tuple[int, int, Any, Any]  # an array's address, bytes, sharding and traceback
_QUESTIONS: tuple[Callable[[Any], Any], ...] = (
    id,
    methodcaller("on_device_size_in_bytes"),
    attrgetter("_sharding"),
    attrgetter("traceback"),
)


def read_arrays(device: Any) -> list[_Row]:
    """Of all its client's devices. Each question is native code, so no array is held past the GIL."""
    arrays = chain.from_iterable(starmap(device.client.live_arrays, [()]))
    columns = [
        map(ask, each) for ask, each in zip(_QUESTIONS, tee(arrays, len(_QUESTIONS)), strict=True)
    ]
    return in_one_hold(zip(*columns, strict=True))


class JaxTracer:
    sample_bytes = 256  # XLA's alignment

    def __init__(self, device: Any) -> None:
        self.armed = False
        self._device = device
        self._places: dict[Any, tuple[Source, tuple[Frame, ...]]] = {}  # by traceback

    def arm(self) -> None:
        self.armed = True

    def disarm(self) -> None:
        self.armed, self._places = False, {}

    def renew(self) -> bool:
        return True

    def capture(self) -> object:
        return read_arrays(self._device)

    def by_source(self, captured: object) -> Mapping[Source, float]:
        totals: dict[Source, float] = defaultdict(float)
        for _, source, _, amount in self.placed(cast(list[_Row], captured)):
            totals[source] += amount
        return totals

    def samples(
        self, lines: Collection[Line] | None, blocks: bytes | None = None
    ) -> dict[int, Sample]:
        return {
            address: Sample(source.line, amount, amount, False, may_be_owned=True)
            for address, source, _, amount in self.placed(read_arrays(self._device))
            if source.warm_up != IMPORTING and (lines is None or source.line in lines)
        }

    def origin(self, line: Line, only: Collection[Source] = ()) -> Origin | None:
        return main_origin(line, [row[1:] for row in self.placed(read_arrays(self._device))], only)

    def placed(self, rows: list[_Row]) -> Iterator[tuple[int, Source, tuple[Frame, ...], int]]:
        """The address, source, stack and bytes of each array that has a part on this device."""
        for address, size, sharding, traceback in rows:
            if traceback is None or self._device not in (devices := sharding.addressable_devices):
                continue
            if traceback not in self._places:
                frames = (
                    code.original(
                        Frame(it.file_name, it.line_num, it.function_name.rpartition(".")[2])
                    )
                    for it in traceback.frames
                )
                stack = code.without_checker(tuple(frames))
                self._places[traceback] = code.source_of(Pool.DEVICE, stack), stack
            yield address, *self._places[traceback], size // len(devices)
