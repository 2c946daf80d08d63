from types import FrameType

def arm(interval_bytes: int, lease_seconds: float, /) -> None:
    """Start an empty trace, with one sample per `interval_bytes` allocated on average."""

def renew(interval_bytes: int, lease_seconds: float, /) -> bool:
    """Extend the lease and patch new libraries. False if the trace has missed calls."""

def disarm() -> None:
    """Drop the trace and take the hooks out."""

def ignore_this_thread() -> None:
    """Never sample what the calling thread allocates."""

def counters() -> tuple[int, int, int, int]:
    """Samples taken, times the table was thinned, samples dropped, and the interval."""

def reserved_bytes() -> int:
    """The address space that the trace's own tables take."""

def live_sites() -> bytes:
    """Three doubles for each site with live samples: its index, bytes and samples."""

def live_blocks() -> bytes:
    """A `Block` of sampler.h for each live sample."""

def site(index: int, /) -> tuple[int, bytes, bytes, int]:
    """A site's pool, frame indexes (uint32) and native return addresses, innermost first.

    Last, for a site with no frames, the site at which Python mostly ran next, or -1.
    """

def frame(index: int, /) -> tuple[str, int, str]:
    """A frame's file, line and function."""

def small_object_stats() -> bytes | None:
    """The text of `sys._debugmallocstats()`, or None if pymalloc is not in use."""

def frame_locals(frame: FrameType, /) -> list[object]:
    """The values of a frame's variables, cells and free variables, with None for the unbound."""

def count_objects(young: int, middle: int, old: int, /) -> list[tuple[type, int]] | None:
    """The tracked objects by type. None if the collector is not laid out as its thresholds say."""
