"""Finds the share of a job's processor time that more cores cannot shorten. It needs Linux.

Each thread gets a timer on its own processor time, so samples fall on the work in proportion. At
each sample, a compiled signal handler asks whether the interrupted thread holds the GIL, and if
not, whether any other thread of the process is running or ready to run. Work that holds the GIL
cannot overlap with other such work, and work that runs alone overlaps with nothing.

Unlike a ratio of times on one and two threads, this does not count waiting for memory as serial.
It does count work that only two threads can share as parallel, so its speed-up is an upper bound.
Serial work may grow with the threads, so the job is also sampled on 16, however few the cores.

Usage: python -m bench.serial sorted|shuffled whole|text
"""

import contextlib
import ctypes
import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter

import numba
import numpy as np

import fastols
from bench import workloads
from fastols.engine import workers

_SIGEV_THREAD_ID = 4
_STAT_BYTES = 32  # of /proc/<pid>/task/<tid>/stat, which reach past the thread's state
_LIBC = ctypes.CDLL(None, use_errno=True)


def _native(library, name, n_arguments, result=ctypes.c_ssize_t):
    """Give a C function whose arguments are all whole numbers or addresses, for Numba to call."""
    address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return ctypes.CFUNCTYPE(result, *[ctypes.c_ssize_t] * n_arguments)(address)


def _handler(stat_files, log):
    """Compile a handler that logs G (holds the GIL), A (runs alone) or P (runs in parallel)."""
    holds_gil = _native(ctypes.pythonapi, "PyGILState_Check", 0, ctypes.c_int)
    pread, memmem = _native(_LIBC, "pread", 4), _native(_LIBC, "memmem", 4)
    write, thread_id = _native(_LIBC, "write", 3), _native(_LIBC, "gettid", 0, ctypes.c_int)
    text = ctypes.create_string_buffer(b"GAP) R ", 8 + _STAT_BYTES * len(stat_files))
    letters = ctypes.addressof(text)
    runnable, buffers = letters + 3, letters + 8
    threads, files = tuple(stat_files), tuple(stat_files.values())

    @numba.cfunc("void(int32)")
    def handler(_):
        letter = 0
        if not holds_gil():
            letter, this_thread, buffer = 1, thread_id(), buffers
            for index in range(len(threads)):
                if threads[index] == this_thread:
                    buffer += index * _STAT_BYTES
            for index in range(len(threads)):
                if threads[index] != this_thread:
                    size = pread(files[index], buffer, _STAT_BYTES, 0)
                    if size > 0 and memmem(buffer, size, runnable, 4):
                        letter = 2
                        break
        write(log, letters + letter, 1)

    handler.text = text  # which must live as long as the code that points into it
    return handler


def _processor_clock(thread):
    """Give the id of a thread's clock, as `pthread_getcpuclockid` forms it."""
    return (~thread << 3) | 6


@contextlib.contextmanager
def _timer_on(thread):
    event = (ctypes.c_int * 16)(0, 0, signal.SIGPROF, _SIGEV_THREAD_ID, thread)  # a sigevent
    timer, each_millisecond = ctypes.c_void_p(), (ctypes.c_long * 4)(0, 10**6, 0, 10**6)
    if _LIBC.timer_create(_processor_clock(thread), event, ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "timer_create failed")
    _LIBC.timer_settime(timer, 0, each_millisecond, None)
    try:
        yield
    finally:
        _LIBC.timer_delete(timer)


def sample(job, seconds):
    """Repeat a job that has already started its threads, and count the samples of each kind."""
    with contextlib.ExitStack() as stack:
        threads = [int(name) for name in os.listdir("/proc/self/task")]
        stat_files = {
            thread: stack.enter_context(open(f"/proc/self/task/{thread}/stat", "rb")).fileno()
            for thread in threads
        }
        log = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
        handler = _handler(stat_files, log.fileno())
        _LIBC.signal(signal.SIGPROF, ctypes.c_void_p(handler.address))
        stack.callback(signal.signal, signal.SIGPROF, signal.SIG_IGN)

        def unsampled_seconds():
            clocks = map(_processor_clock, threads)
            return time.process_time() - sum(map(time.clock_gettime, clocks))

        before, end = unsampled_seconds(), time.perf_counter() + seconds
        with contextlib.ExitStack() as timers:
            for thread in threads:
                timers.enter_context(_timer_on(thread))
            while time.perf_counter() < end:
                job()
        if unsampled_seconds() - before > 0.02 * seconds:
            raise RuntimeError("The job works on new threads, which are not sampled.")
        log.seek(0)
        return Counter(log.read().decode())


def amdahl_speedup(serial_share, n_cores):
    """Give 1 / (s + (1 - s) / n), the most that n cores gain over one (Amdahl, 1967)."""
    return 1 / (serial_share + (1 - serial_share) / n_cores)


def figures_of_main_job(order, keys):
    shape = workloads.MAIN.sized()
    table = workloads.in_order(workloads.table_of(shape), order)
    table = workloads.with_text_keys(table) if keys == "text" else table

    def sampled(threads):
        """Give the samples of each kind, and the serial milliseconds of one job."""
        runs = []

        def job():
            fastols.ols(table, y="y", x=shape.names, by="key", threads=threads).coefficients()
            runs.append(time.process_time())

        together = threading.Barrier(threads)  # so that every thread exists before it is sampled
        workers.run(lambda _: together.wait(), range(threads), threads)
        job()
        job()
        counts = sample(job, 0.3 if workloads.is_smoke() else 6)
        seconds = statistics.median(np.diff(runs[1:]))
        return counts, 1e3 * seconds * (counts["G"] + counts["A"]) / counts.total()

    (counts, on_two), (_, on_many) = sampled(2), sampled(16)
    gil, alone = counts["G"] / counts.total(), counts["A"] / counts.total()
    return {
        "Holds the GIL": gil,
        "Alone without it": alone,
        "Serial share": gil + alone,
        **{
            f"Most on {n_cores} cores": amdahl_speedup(gil + alone, n_cores) for n_cores in (16, 64)
        },
        "Serial ms": on_two,
        "On 16 threads": on_many,
        "Samples": counts.total(),
    }


if __name__ == "__main__":
    print(json.dumps(figures_of_main_job(*sys.argv[1:])))
