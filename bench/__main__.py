"""Prints a table of timings, and exits with 1 if a target is missed."""

import argparse
import importlib
import os
import pkgutil
import platform
import sys

from bench import topics
from bench.measure import Amount, Comparison, Row, measure
from bench.site import scratch_site

ROW = "{:<38} {:>9} {:>9}   {:<22} {:>9} {:>9} {:>7}  {}"


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(topics.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios that have a target")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.topics) - set(known):
        parser.error(f"cannot find the topic {min(unknown)}. Choose from {', '.join(known)}")
    if not options.isolated:  # a network namespace with only loopback, so that no peer can call out
        os.execvp("bwrap", ["bwrap", "--dev-bind", "/", "/", "--unshare-net", *again()])

    machine = f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}. Times are in ms.\n")
    print(ROW.format("sandboxd", "median", "p95", "peer", "median", "p95", "ratio", "target"))
    rows: list[Row] = []
    for name in options.topics or known:
        topic = importlib.import_module(f"{topics.__name__}.{name}")
        with scratch_site() as site:
            rows += map(report, topic.comparisons(site))
    if options.chart:
        from bench.chart import draw

        draw([row for row in rows if row.peer_name and row.target], options.chart)
    return 0 if all(row.met for row in rows) else 1


def again() -> list[str]:
    return [sys.executable, "-m", "bench", "--isolated", *sys.argv[1:]]


def report(work: Comparison | Amount) -> Row:
    """Measures and prints one row."""
    if isinstance(work, Amount):
        row, cells = Row(work.name, "", work.value, work.target), [f"{work.value:.1f} {work.unit}", *[""] * 5]
    else:
        ours, peer = measure(work)
        row = Row(work.name, work.peer_name, ours.median / peer.median, work.target)
        times = [f"{seconds * 1000:.2f}" for seconds in (ours.median, ours.tail, peer.median, peer.tail)]
        cells = [*times[:2], work.peer_name, *times[2:], f"{row.value:.2f}"]
    verdict = "-" if row.target is None else f"{row.target:g} {'met' if row.met else 'MISSED'}"
    print(ROW.format(row.name, *cells, verdict), flush=True)
    return row


sys.exit(main())
