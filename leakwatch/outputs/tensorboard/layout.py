"""The layout of TensorBoard's Custom Scalars tab, where the curves of a family share a chart."""

from __future__ import annotations

from leakwatch.outputs.tensorboard.wire_format import integer, message, string

# The names that the plugin looks for.
TAG, PLUGIN = "custom_scalars__config__", "custom_scalars"
# The fields of Layout, Category, Chart and MultilineChartContent in the plugin's layout.proto.
_CATEGORY = 2
_CATEGORY_TITLE, _CHART, _CLOSED = 1, 2, 3
_CHART_TITLE, _MULTILINE = 1, 2
_TAG_PATTERN = 1

# Each group's charts, with a pattern for their tags. Only the first group is open.
_GROUPS = {
    "leakwatch": {
        "Memory, MiB": "total|rss",
        "Growing lines, MiB": "sites/.*/live",
        "Growth of the main process, MiB/min": "rss_growth_mib_per_min",
    },
    "leakwatch: workers and GPUs": {
        "Workers, MiB": "workers/.*",
        "Allocated on each GPU, MiB": "gpu/.*/allocated",
        "Ray's object store, MiB": "object_store/.*",
    },
    "leakwatch: the main process": {
        "Memory by kind, MiB": "vitals/(anonymous|heap|allocator_free|file|shared|mapping)",
        "Threads, descriptors and children": "vitals/(threads|descriptors|children)",
        "Change in objects": "objects/(total_diff|diff/.*)",
        "Change in tracemalloc's lines, MiB": "tracemalloc/.*/bytes_diff_mib",
    },
}


def _chart(title: str, tags: str) -> bytes:
    lines = message(_MULTILINE, string(_TAG_PATTERN, f"^leakwatch/({tags})$"))
    return message(_CHART, string(_CHART_TITLE, title), lines)


def layout() -> bytes:
    return b"".join(
        message(
            _CATEGORY,
            string(_CATEGORY_TITLE, name),
            *(_chart(title, tags) for title, tags in charts.items()),
            integer(_CLOSED, number > 0),
        )
        for number, (name, charts) in enumerate(_GROUPS.items())
    )
