"""The text of a case's row, and of the totals. A result has a key for each part that was run."""

from pathlib import Path

from benchmarks.wild.scoring import memory_rate

# Each counts against its part's total when the part's run has failed.
ASPECTS = {
    "faulty": ("found", "line", "package", "rate"),
    "fixed": ("quiet",),
    "peers": ("tracemalloc line", "tracemalloc package", "memray line", "memray package"),
}


def marks(result, parts=tuple(ASPECTS)):
    return {
        aspect: result[part].get("marks", {}).get(aspect, False)
        for part in parts
        if part in result
        for aspect in ASPECTS[part]
    }


def failures(result):
    return [part["failure"] for part in result.values() if "failure" in part]


def row(case, result):
    scores = ", ".join(f"{key} {'yes' if it else 'NO'}" for key, it in marks(result).items())
    details = [("failed", failure) for failure in failures(result)]
    for name, describe in (("bare", _bare), ("faulty", _faulty), ("fixed", _fixed)):
        if name in result and "failure" not in result[name]:
            details += describe(result[name])
    head = (
        f"{case.command} ({case.package} {case.faulty}, {case.fixed or 'a workaround'}): {scores}"
    )
    return "\n".join([head, *(f"  {name:8} {text}" for name, text in details if text)])


def totals(results):
    marked = [marks(result) for result in results]
    lines = [f"{key}: {sum(it[key] for it in marked)} of {len(marked)}" for key in marked[0]]
    if "faulty" in results[0]:
        labels = [label for result in results if (label := result["faulty"].get("label"))]
        right = sum(label["leads_to_fix"] for label in labels)
        unlabelled = len(results) - len(labels)
        lines.append(f"advice, model-labelled: {right} of {len(labels)}; {unlabelled} unlabelled")
    return "\n".join(lines)


def _rate(bytes_per_second):
    return "no rate" if bytes_per_second is None else f"{bytes_per_second * 60 / 2**20:.1f} MiB/min"


def _bare(part):
    return [("bare", f"faulty {_rate(part['faulty'])}, fixed {_rate(part['fixed'])}")]


def _faulty(part):
    outside = (
        f"{_rate(part['outside_bytes_per_second'])}, {part['outside_bytes_per_step']:,.0f} B a step;"
        f" {_rate(part['expected_bytes_per_second'])} at the watched run's pace"
    )
    finding, label = part["finding"], part["label"]
    if not finding:
        return [("outside", outside), ("said", part["verdict"])]
    site = (finding["sites"] or [{}])[0]
    line = site.get("file") and f"{Path(site['file']).name}:{site['line']}"
    package = finding.get("package")
    judged = label and f"{'right' if label['leads_to_fix'] else 'WRONG'}: {label['reason']}"
    said = f"{finding['verdict']}, {finding['kind']}, in {finding['process']}"
    return [
        ("outside", outside),
        ("said", f"{said}, {_rate(memory_rate(finding))}"),
        ("at", "  ".join(filter(None, (line, site.get("native"))))),
        ("package", package and f"{package.get('name')} {package.get('version')}"),
        *((key, finding[key]) for key in ("holder", "cause", "fix")),
        ("advice", judged or "unlabelled"),
    ]


def _fixed(part):
    return [("fixed", "; ".join([part["verdict"], *part["alarms"]]))]
