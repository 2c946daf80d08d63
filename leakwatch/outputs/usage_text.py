"""The wording of what uses the memory: at a peak, near a limit, and after a death."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from leakwatch.outputs.phrases import first_few, indented, node_name, place, plain
from leakwatch.report import Limit, OutOfMemory, Peak, Report, Resource, Site, Tensors, Use
from leakwatch.support import units

MOST_USES = 5
# An allocation within this many frames of the user's line needs no "through <function>".
SHALLOW = 3
_RESOURCES = {"shared_memory": "shared memory", "gpu": "GPU memory"}
MOST_DETAILS = 3
# The console shows a use from this share of the total. The report has every role, however small.
LEAST_SHOWN = 0.005
# The closing line names the largest use of a peak from this share of it.
LEAST_OF_A_PEAK = 0.02
_ROLES = {"optimizer": "optimizer state"} | {
    it: it for it in ("parameters", "gradients", "activations")
}
_LINKS = {"optimizer": "in", "activations": "kept by"}
_WHY = {
    "leak": "a leak took the room",
    "peak": "one phase needed more than the steps before it",
    "size": "it does not fit",
    "fragmentation": "the free memory is not in one piece",
    "neighbours": "other programs took the room",
}


def use_name(use: Use) -> str:
    name = ", from ".join(
        filter(None, (use.holder, *map(place if use.role else _origin, use.sites[:1])))
    )
    if use.role:
        name = _ROLES[use.role] + (
            f" {_LINKS.get(use.role, 'of') if use.holder else 'from'} {name}" if name else ""
        )
    return plain(name or "the rest")


def use_details(use: Use) -> list[str]:
    """Extra rows for a use of a GPU: its largest shapes and, for activations, its lines and modules."""
    lines = [f"{units.size(it.bytes or 0)} {place(it)}" for it in use.sites[:MOST_DETAILS]]
    modules = [f"{units.size(size)} {name}" for name, size in use.modules[:MOST_DETAILS]]
    parts = (
        ("line", lines if use.role == "activations" and len(lines) > 1 else ()),
        ("module", modules),
        ("shape", list(map(_tensors_text, use.tensors[:MOST_DETAILS] * _is_data(use)))),
    )
    return [plain(f"by {kind}: {'; '.join(texts)}") for kind, texts in parts if texts]


def _is_data(use: Use) -> bool:
    """Whether its lines and shapes tell more than its role does."""
    return use.role in (None, "activations")


def _tensors_text(tensors: Tensors) -> str:
    shape = units.shape_text(tensors.shape, tensors.dtype)
    count = f" ({tensors.count:,} of them)" if tensors.count > 1 else ""
    return f"{units.size(tensors.bytes)} in {shape}{count}"


def _origin(site: Site) -> str:
    """A site's line and, if that calls deep into a library, the function that allocates."""
    if site.file is None:
        return f"threads of {site.native}"
    is_deep = site.stack and all(frame.file != site.file for frame in site.stack[:SHALLOW])
    return place(site) + (f", through {site.stack[0].function}" if is_deep else "")


def use_rows(uses: Sequence[Use], most_uses: int = MOST_USES) -> list[tuple[str, str]]:
    rows, is_alone = [], all(len(use.processes) < 2 for use in uses[-1:])
    least = LEAST_SHOWN * sum(use.bytes + (use.pins or 0) for use in uses)
    shown = [use for use in uses[:-1] if use.bytes + (use.pins or 0) >= least]
    first = [use for use in shown if not use.kind][:most_uses]
    shown = [use for use in shown if use in first or use.kind or use.role or use.pins]
    for use in shown:
        text = use_name(use)
        if use.detail:
            text = ", from ".join([f"{use.holder}: {use.detail}", *map(_origin, use.sites[:1])])
        if use.tensors and not _is_data(use):
            # An optimizer's counters of steps are tensors too.
            types = dict.fromkeys(it.dtype for it in use.tensors if it.shape)
            text += plain(f", in {' and '.join(types)}") * bool(types)
        if use.ceiling:
            text += f", filling to {units.size(use.ceiling)}"
        if use.pins:
            text += f", pinning {units.size(use.pins)}"
        if len(use.processes) > 1:
            text += f", in {len(use.processes)} processes ({first_few(use.processes)})"
        elif use.processes and not is_alone:
            text += f", in {use.processes[0]}"
        source = use.sites[0].source if use.sites and _is_data(use) else None
        rows.append((units.size(use.bytes), f"{text}    {source or ''}"))
        rows += [("", detail) for detail in use_details(use)]
    rest = sum(use.bytes for use in uses) - sum(use.bytes for use in shown)
    return [*rows, (units.size(rest), "the rest")] if rows else []


def ran_out(found: OutOfMemory) -> str:
    resource = _RESOURCES.get(found.resource, found.resource)
    step = "" if found.step is None else f" at step {found.step:,}"
    process = found.process.removesuffix(f" [{found.pid}]")
    resource += f" on {found.device}" if found.device else ""
    node = f" on node {node_name(found.node)}" if found.node else ""
    has_no_steps = found.why == "peak" and not found.step
    why = "one phase needed too much" if has_no_steps else _WHY[found.why]
    return plain(f"out of {resource} in {process} (pid {found.pid}{node}){step}: {why}")


def _our_part(size: int | None) -> str:
    return f", about {units.size(size)} of it by leakwatch itself" if size else ""


def unit_of(found: OutOfMemory) -> Callable[[int], str]:
    return "{:,}".format if found.resource in ("descriptors", "mappings") else units.size


def post_mortem(found: OutOfMemory) -> str:
    amount = unit_of(found)
    rows = []
    if found.used is not None and found.limit is not None:
        limit = f"{amount(found.limit)} ({found.limit_source})"
        seen = "with" if found.device else "last seen with"
        ours = _our_part(found.used_by_leakwatch)
        rows.append(("limit", f"{limit}, {seen} {amount(found.used)} in use{ours}"))
    if found.requested:
        tensor = found.requested_tensor
        shape = (
            f", for a tensor of {units.shape_text(tensor.shape, tensor.dtype)}" if tensor else ""
        )
        rows.append(("asked", plain(f"for {amount(found.requested)}{shape}")))
    if found.at:
        rows.append(("at", f"{_origin(found.at)}    {found.at.source or ''}"))
    rows += use_rows(found.uses)
    return "\n".join([f"leakwatch: {ran_out(found)}", *indented(rows + failure_rows(found))])


def failure_rows(found: OutOfMemory) -> list[tuple[str, str]]:
    """What follows the uses: the options, the cause, the fixes and the evidence."""
    rows = (
        ("options", "; ".join(f"{name}: {state}" for name, state in found.options)),
        ("cause", found.cause),
        ("fix", found.fix),
        *(("and" if each.fits is False else "or", each.text) for each in found.fixes[1:]),
        ("evidence", found.evidence),
    )
    return [(name, plain(text)) for name, text in rows if text]


def near_the_limit(
    limit: Limit, per_second: float | None, uses: Sequence[Use], leakwatch_bytes: int | None
) -> str:
    text = (
        f"leakwatch: near the limit: {units.size(limit.used_bytes)} of {units.size(limit.bytes)} "
        f"({limit.source}) is in use{_our_part(leakwatch_bytes)}"
    )
    if per_second:
        seconds = max((limit.bytes - limit.used_bytes) / per_second, 1)
        text += f". At {units.size(per_second)}/s, the rest lasts about {units.duration(seconds)}"
    return "\n".join([text, *indented(use_rows(uses))])


def leading_peak(report: Report, resource: Resource = "memory") -> Peak | None:
    peaks = (peak for peak in report.peaks if peak.resource == resource)
    return max(peaks, key=lambda peak: peak.bytes, default=None)


def peaks_in_brief(report: Report) -> list[str]:
    """One phrase for the highest peak on the host, and one for the highest on any device."""
    peaks = (leading_peak(report), leading_peak(report, "gpu"))
    return [_peak_in_brief(report, peak) for peak in peaks if peak]


def _peak_in_brief(report: Report, peak: Peak) -> str:
    text = f"peak {units.size(peak.bytes)}" + (plain(f" on {peak.device}") if peak.device else "")
    if any((main.node, main.pid) != (peak.node, peak.pid) for main in report.processes[:1]):
        text += f" in {plain(peak.process)}"
    if peak.step is not None and report.step is not None:
        text += f" at step {peak.step:,}"
    if peak.with_leakwatch:
        text += f" ({units.size(peak.with_leakwatch)} while leakwatch looked at the heap)"
    own = (it for it in peak.uses[:-1] if it.kind in (None, "allocator", "garbage"))
    if (largest := next(own, None)) and largest.bytes >= LEAST_OF_A_PEAK * peak.bytes:
        link = "" if largest.role else "in " if largest.holder else "from "
        text += f", {units.size(largest.bytes)} of it {link}{use_name(largest)}"
    return text
