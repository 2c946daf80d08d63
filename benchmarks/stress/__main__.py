"""The long forms of the stress tests.

mix      forks, signals that raise, threads, greenlets, dlopen, watches and the sampler, at random
arming   the sampler armed again and again, beside other allocators and tools
kills    a run's files after a kill at a random moment
"""

import argparse
import math
import textwrap

from benchmarks.stress import arming, kills, mix

# Of each, in one process. A hang or a crash ends only its own seed.
FORKS_AND_SIGNALS_PER_SEED = 500
MOST_HARMS_SHOWN = 5


def run_mix(options):
    """The bare twin must come through unharmed too, or the watched run would prove nothing."""
    seeds = math.ceil(max(options.forks, options.signals) / FORKS_AND_SIGNALS_PER_SEED)
    amounts = [math.ceil(total / seeds) for total in (options.forks, options.signals)]
    totals = {"bare": mix.Tally(), "watched": mix.Tally()}
    for seed in range(options.seed, options.seed + seeds):
        for twin, ingredients in (("bare", mix.BARE), ("watched", mix.WATCHED)):
            chosen = [each for each in ingredients if each not in options.without]
            tally = mix.run(seed, *amounts, chosen, options.hang_seconds)
            totals[twin] += tally
            print(f"seed {seed}, {twin}: {tally}", flush=True)
            for harm in tally.harms[:MOST_HARMS_SHOWN]:
                print(textwrap.indent(harm, "    "), flush=True)
    for twin, total in totals.items():
        print(f"in all, {twin}: {total}")
    return not any(total.harms for total in totals.values())


def run_arming(options):
    has_passed = True
    for setting in arming.SETTINGS:
        result = arming.churn(setting, options.cycles)
        if result is None:
            print(f"{setting}: not installed", flush=True)
            continue
        has_passed &= result.returncode == 0
        output = f"{result.stdout}{result.stderr}".strip()
        print(f"{setting}: status {result.returncode}, {output}", flush=True)
    return has_passed


def run_kills(options):
    opened = sum(kills.kill_at_random(seed) > 0 for seed in range(options.kills))
    print(f"report, history and events opened after {opened} of {options.kills} kills")
    return opened == options.kills


PARTS = {"mix": run_mix, "arming": run_arming, "kills": run_kills}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=PARTS, help="only this one")
    parser.add_argument("--forks", type=int, default=10_000)
    parser.add_argument("--signals", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="the first of the mix's seeds")
    parser.add_argument("--without", nargs="+", choices=mix.WATCHED, default=[])
    parser.add_argument("--hang-seconds", type=float, default=mix.HANG_SECONDS)
    parser.add_argument("--cycles", type=int, default=1000, help="of arming, in each setting")
    parser.add_argument("--kills", type=int, default=30)
    options = parser.parse_args()
    if max(options.forks, options.signals) < 1:
        parser.error("there must be at least one fork or signal")
    passed = [run(options) for name, run in PARTS.items() if options.part in (None, name)]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
