"""The layout of TensorBoard's Custom Scalars tab, where the curves of a family share a chart."""

from __future__ import annotations

from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

# The names that the plugin looks for.
TAG, PLUGIN = "custom_scalars__config__", "custom_scalars"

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


def layout() -> bytes:
    whole = Layout()
    for number, (name, charts) in enumerate(_GROUPS.items()):
        group = whole.category.add(title=name, closed=number > 0)
        for title, tags in charts.items():
            group.chart.add(title=title).multiline.tag.append(f"^leakwatch/({tags})$")
    return bytes(whole.SerializeToString())
