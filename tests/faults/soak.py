"""`make soak`: all the faults together, under a crowd of clients whose every call is checked."""

import argparse
import itertools
import time
from collections import Counter
from random import Random

from faults.crowd import crowd
from faults.kills import KILLS, kill_the_daemon
from faults.neighbours import NEIGHBOURS
from faults.rig import rigged
from faults.shortages import SHORTAGES

CALLS_PER_SECOND = 100_000 / 600
MEMORY_GROWTH = 1.25  # over the last round; an allocator keeps some of what it is given back
FAULTS = [*KILLS, *NEIGHBOURS, *SHORTAGES]
SURVIVED = [fault for fault in FAULTS if fault is not kill_the_daemon]
# A new daemon hides the old one's leaks, so one daemon lives through the last two rounds.
ROUNDS = [(0.3, [*FAULTS, kill_the_daemon, kill_the_daemon]), (0.25, SURVIVED), (0.45, SURVIVED)]


def soak(seconds, clients, seed):
    random, calls, faults, sizes = Random(seed), Counter(), Counter(), []
    with rigged() as rig:
        before = rig.census()
        for number, (share, choices) in enumerate(ROUNDS, 1):
            end = time.monotonic() + seconds * share
            with crowd(rig, clients, random.random()) as tally:
                # The rarest come first, so that a short soak has as many kinds as fit.
                for fault in itertools.cycle(sorted(random.sample(choices, len(choices)), key=faults.__getitem__)):
                    began = time.monotonic()
                    fault(rig, random)
                    print(f"{fault.__name__.replace('_', ' ')}: {time.monotonic() - began:.1f} s", flush=True)
                    faults[fault] += 1
                    if time.monotonic() > end:
                        break
            calls += tally
            sizes.append(rig.daemon.memory_info().rss >> 20)
            print(f"round {number}: {tally.total():,} calls; daemon at {sizes[-1]} MiB", flush=True)
            rig.check(before)
    errors = Counter({name: calls.pop(name) for name in list(calls) if name.endswith("Error")})
    _show("checked calls", calls)
    _show("typed errors, all while the daemon was dead or out of descriptors", errors)
    _show("faults", Counter({fault.__name__.replace("_", " "): faults[fault] for fault in FAULTS}))
    _show("held before and after", before)
    assert sizes[-1] <= sizes[-2] * MEMORY_GROWTH, "the daemon's memory keeps growing"
    assert calls.total() >= (wanted := round(seconds * CALLS_PER_SECOND)), f"fewer than {wanted:,} calls were made"
    print("No output was lost, repeated or misdelivered, no command ran twice, and the audit log verifies.")


def _show(title, counts):
    print(f"{title}:", *(f"{count:>10,}  {name}" for name, count in counts.most_common()), sep="\n")
    print(f"{counts.total():>10,}  in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    soak(**vars(parser.parse_args()))
