"""The threads that finish futures, and so run their callbacks."""

import atexit
import itertools
import os
import signal
import threading
from collections.abc import Callable

from .. import Handle, _native

_STOP = 0
_MOST_IDLE = 2


class _Pool:
    """A callback may wait for another future, as PowerSGD's do. So one thread is always free."""

    def __init__(self) -> None:
        self._completions = _native.Completions()
        self._tokens = itertools.count(_STOP + 1)
        # A handle can have one watch, but a barrier's future may need it as well as its own.
        self._handles: dict[int, Handle] = {}
        self._callbacks: dict[Handle, list[Callable[[], None]]] = {}
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._lock = threading.Lock()

    def watch(self, handle: Handle, callback: Callable[[], None]) -> None:
        with self._lock:
            if handle in self._callbacks:
                self._callbacks[handle].append(callback)
                return
            token = next(self._tokens)
            self._handles[token], self._callbacks[handle] = handle, [callback]
            self._keep_one_idle()
        self._completions.watch(handle, token)

    def _keep_one_idle(self) -> None:
        if self._idle == 0:
            thread = threading.Thread(target=self._serve, name="metaroce-futures", daemon=True)
            thread.start()
            self._threads.add(thread)
            self._idle += 1

    def _serve(self) -> None:
        while (token := self._completions.get()) != _STOP:
            with self._lock:
                callbacks = self._callbacks.pop(self._handles.pop(token))
                self._idle -= 1
                if self._handles:
                    self._keep_one_idle()
            while callbacks:
                callbacks.pop(0)()
            with self._lock:
                if self._idle == _MOST_IDLE:
                    self._threads.remove(threading.current_thread())
                    return
                self._idle += 1
        self._completions.put(_STOP)

    def abort(self) -> None:
        with self._lock:
            handles = list(self._handles.values())
        for handle in handles:
            handle.abort()

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter ends would crash the process."""
        _native.close_all()
        self._completions.put(_STOP)
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join(timeout=5)


_pool = _Pool()
_wakeup_fd: int | None = None


def when_finished(handle: Handle, callback: Callable[[], None]) -> None:
    _pool.watch(handle, callback)


def hear_ctrl_c() -> None:
    """From now on, Ctrl-C aborts the calls that futures stand for.

    Torch's wait for a future, which is where DDP waits, ends for no signal. But Python writes each
    signal's number to a descriptor, if it is given one. A program that has done so keeps its own.
    """
    global _wakeup_fd
    if _wakeup_fd is not None or threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    if (theirs := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(theirs)
        os.close(reader)
        os.close(writer)
        return
    _wakeup_fd = writer
    threading.Thread(target=_listen, args=[reader], name="metaroce-signals", daemon=True).start()


def _listen(reader: int) -> None:
    while numbers := os.read(reader, 64):
        # A program with a handler of its own may mean to finish the step.
        if (
            signal.SIGINT in numbers
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            _pool.abort()


def _start_afresh() -> None:
    """A forked child has none of the threads, and its signals are not its parent's."""
    global _pool, _wakeup_fd
    if _wakeup_fd is not None and (current := signal.set_wakeup_fd(-1)) != _wakeup_fd:
        signal.set_wakeup_fd(current)
    _pool, _wakeup_fd = _Pool(), None


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _pool.stop())
