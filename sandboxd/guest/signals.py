"""Signal handling for the guest and its runners."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the same, less the enums that take a new guest a millisecond

_UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}


def shrug_off() -> None:
    """Survives what commands send. A handler, unlike ignoring or blocking, is not inherited by a program."""
    for number in signal.valid_signals() - _UNCATCHABLE:
        signal.signal(number, signal.SIG_DFL if number in _FAULTS else lambda *_: None)
        signal.siginterrupt(number, False)  # Python would not try a rename again that waits for the observer
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def block_all() -> None:
    """For a thread beside the main one."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def wakeup() -> int:
    """A descriptor that becomes readable with each signal, and so whenever a child ends."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return readable
