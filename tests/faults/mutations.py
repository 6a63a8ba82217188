"""Damages good samples, so that a parser is led deep before it meets the damage. FUZZ=N runs N times as many."""

import copy
import os
import signal
from random import Random

HANG_SECONDS = 10  # of processor time, for one input
_TOKENS = [
    *(bytes([byte]) for byte in b"\0\n\r\t \"'\\/*?[]{}()!^-.,:=#%@~$`0\x1b\x7f\x80\xff"),
    *(b"**", b"..", b"[z-a]", b"[[:alpha:]]", b"\xef\xbb\xbf", b"\xff" * 4, bytes(4), b"9" * 5000, b"1e999", b"nan"),
    *("\u0130\u00df\u0663\u2028\u202e\U0001f600".encode(), b"\\u0000", b"\\ud800", b"\\000", b"xn--"),
]
_VALUES = [None, True, 0, -1, 1 << 70, 1.5, float("inf"), "", [], {}, [[]], [{}], {"": {}}, [None]]


def damaged(random, data):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 3, 8])):
        start = random.randint(0, len(data))
        end = start + random.choice([0, 0, 1, 1, 2, 4, 16])
        token = random.choice(_TOKENS)
        match random.randrange(7):
            case 0:
                data[start : start + 1] = random.randbytes(1)
            case 1:
                data[start : start + len(token)] = token
            case 2:
                del data[start : random.choice([end, end, None])]
            case 3:
                data[start:end] *= random.choice([2, 40, 1500])
            case _:
                data[start:end] = token
    return bytes(data)


def damaged_text(random, text):
    return os.fsdecode(damaged(random, os.fsencode(text)))


def damaged_tree(random, tree):
    """For JSON and TOML, which few damaged bytes get past."""
    if isinstance(tree, dict | list) and tree and random.random() < 0.95:
        tree = copy.copy(tree)
        key = random.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if isinstance(tree, dict) and random.random() < 0.15:
            tree[damaged_text(random, key)] = tree.pop(key)
        else:
            tree[key] = damaged_tree(random, tree[key])
        return tree
    return damaged_text(random, tree) if isinstance(tree, str) and random.random() < 0.8 else random.choice(_VALUES)


def fuzz(check, samples, rounds, refusal=()):
    """`check` must pass on each sample. On a damaged one it may raise `refusal`, and nothing else."""

    def hang(*_):
        raise AssertionError("it hangs")

    for sample in samples:
        check(sample)
    random, usual = Random(0), signal.signal(signal.SIGPROF, hang)
    try:
        for _ in range(rounds * int(os.environ.get("FUZZ", 1))):
            sample = random.choice(samples)
            case = {bytes: damaged, str: damaged_text}.get(type(sample), damaged_tree)(random, sample)
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            try:
                check(case)
            except refusal:
                pass
            except BaseException as error:
                error.add_note(f"The input: {case!a:.3000}")
                raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, usual)
