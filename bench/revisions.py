"""Runs calls on another revision of fastols, in a process that lasts from case to case."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np

from bench.measuring import seconds_of, settle, with_peak_memory
from bench.turns import Contender

ROOT = Path(__file__).parents[1]


class MissingRevisionError(Exception):
    pass


class WorkerError(Exception):
    pass


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def checkout(revision):
    """Give a folder with a revision's packages. It is kept, so that its kernels compile once."""
    try:
        commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except (OSError, subprocess.CalledProcessError) as error:
        raise MissingRevisionError(f"git has no revision {revision} here") from error
    folder = ROOT / ".benchmarks" / "revisions" / commit.decode().strip()
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        archive = _git("archive", folder.name, "fastols", "kernels")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(unfinished, filter="data")
        unfinished.rename(folder)
    return folder


def python_on(folder, *arguments, **variables):
    """Give the arguments of `subprocess.run` for a Python that imports the fastols in `folder`."""
    path = os.pathsep.join(map(str, (folder, folder / "kernels", ROOT)))
    return {
        "args": [sys.executable, "-P", *map(str, arguments)],
        "env": os.environ | variables | {"PYTHONPATH": path},
    }


def _send(pipe, message):
    buffers = []
    pickled = cloudpickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    pickle.dump([part.nbytes for part in parts], pipe)
    pipe.writelines(parts)
    pipe.flush()


def _receive(pipe):
    # Arrays arrive in NumPy's own memory, so that they get the same huge pages as the sender's.
    parts = [np.empty(size, np.uint8) for size in pickle.load(pipe)]
    for part in parts:
        pipe.readinto(part)
    return parts


def _unpickled(parts):
    return pickle.loads(parts[0], buffers=parts[1:])


class Worker:
    """A process that holds one call, with a copy of its data, and times it on request."""

    def __init__(self, folder):
        self.folder = folder
        self._start()

    def _start(self):
        self._process = subprocess.Popen(
            **python_on(self.folder, "-m", "bench.revisions"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=2**20,
        )

    def tell(self, request, argument=None):
        if self._process.poll() is not None:  # an earlier case ended it
            self._start()
        _send(self._process.stdin, (request, argument))

    def reply(self):
        try:
            failure, answer = _unpickled(_receive(self._process.stdout))
        except EOFError:
            failure = f"The process ended with status {self._process.wait()}."
        if failure:
            raise WorkerError(failure)
        return answer

    def ask(self, request, argument=None):
        self.tell(request, argument)
        return self.reply()

    def close(self):
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()


@dataclass
class InWorker(Contender):
    """A contender whose call has been loaded into a worker."""

    worker: Worker | None = None

    def watched_call(self):
        return self.worker.ask("watch")

    def time_rounds(self, n_rounds, n_calls):
        return self.worker.ask("time", (n_rounds, n_calls))


def _serve():
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a call prints must not mix with the replies
    call = None
    while requests.peek(1):
        parts, answer = _receive(requests), None
        try:
            request, argument = _unpickled(parts)
            if request == "load":
                call = argument
            elif request == "watch":
                answer = with_peak_memory(call)
            else:
                n_rounds, n_calls = argument
                answer = [seconds_of(call, n_calls) for _ in range(n_rounds)]
            settle()
            _send(replies, (None, answer))
        except Exception:
            _send(replies, (traceback.format_exc(), None))


if __name__ == "__main__":
    _serve()
