"""Prints a table of timings, and exits with 1 if a target is missed."""

import argparse
import importlib
import os
import pkgutil
import platform
import sys

from bench import topics
from bench.measure import Amount, Comparison, measure
from bench.site import scratch_site

ROW = "{:<38} {:>9} {:>9}   {:<22} {:>9} {:>9} {:>7}  {}"


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(topics.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.topics) - set(known):
        parser.error(f"cannot find the topic {min(unknown)}. Choose from {', '.join(known)}")
    if not options.isolated:  # a network namespace with only loopback, so that no peer can call out
        os.execvp("bwrap", ["bwrap", "--dev-bind", "/", "/", "--unshare-net", *again()])

    machine = f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}. Times are in ms.\n")
    print(ROW.format("sandboxd", "median", "p95", "peer", "median", "p95", "ratio", "target"))
    met = []
    for name in options.topics or known:
        topic = importlib.import_module(f"{topics.__name__}.{name}")
        with scratch_site() as site:
            met += map(report, topic.comparisons(site))
    return 0 if all(met) else 1


def again() -> list[str]:
    return [sys.executable, "-m", "bench", "--isolated", *sys.argv[1:]]


def report(comparison: Comparison | Amount) -> bool:
    """Measures and prints one row. Returns whether its target, if any, is met."""
    if isinstance(comparison, Amount):
        met, value = comparison.value <= comparison.target, f"{comparison.value:.1f} {comparison.unit}"
        print(ROW.format(comparison.name, value, *[""] * 5, f"{comparison.target:g} {'met' if met else 'MISSED'}"))
        return met
    ours, peer = measure(comparison)
    ratio = ours.median / peer.median
    met = comparison.target is None or ratio <= comparison.target
    verdict = "-" if comparison.target is None else f"{comparison.target:g} {'met' if met else 'MISSED'}"
    times = [f"{seconds * 1000:.2f}" for seconds in (ours.median, ours.tail, peer.median, peer.tail)]
    print(
        ROW.format(comparison.name, *times[:2], comparison.peer_name, *times[2:], f"{ratio:.2f}", verdict), flush=True
    )
    return met


sys.exit(main())
