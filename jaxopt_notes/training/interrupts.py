"""Signals as requests to stop at the next safe moment."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals(saves: bool) -> Iterator[threading.Event]:
    """The first Ctrl-C inside the block only sets the event; a second raises as usual.

    An exception between handing buffers to a compiled call and storing its result would lose them.
    If the block ``saves``, SIGTERM sets the event too, and takes its usual course afterwards.
    """
    requested, received = threading.Event(), []
    usual: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            usual[signal.SIGINT] = signal.default_int_handler
        if saves and (handler := signal.getsignal(signal.SIGTERM)) not in (None, signal.SIG_IGN):
            usual[signal.SIGTERM] = handler

    def note(number: int, _: Any) -> None:
        requested.set()
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, usual[number])

    for number in usual:
        signal.signal(number, note)
    try:
        yield requested
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)
