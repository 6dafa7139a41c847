"""The fork server: it imports the backend, never starts it, and forks trials on request.

A fork of a process that has started TensorFlow or CUDA hangs, and a new interpreter costs seconds.
A fork of this one costs milliseconds. `launcher.ForkServer` is the caller's side.
"""

import contextlib
import gc
import importlib
import os
import pickle
import socket
import sys
import threading
import traceback

from memtune import backends
from memtune.backends.base import Backend
from memtune.executors import worker
from memtune.process import channel, lifeline
from memtune.serialize import patches

_MOST_DESCRIPTORS = 16


def main(control: int, caller: int) -> None:
    """Answers the caller's requests, one at a time, until it goes."""
    lifeline.end_with_caller(caller)
    gc.disable()  # Nearly all that importing allocates stays, so collecting is wasted time.
    backend = backends.current()
    backend.warm_up()
    importlib.import_module("memtune.serialize.copies")
    with socket.socket(fileno=control) as connection, contextlib.suppress(EOFError):
        while True:
            _, descriptors, _, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
            verb, argument = pickle.loads(channel.receive(control))
            reply: int | None = None
            if verb == "reap":
                reply = os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1])
            elif _load(backend, *argument):
                reply = _fork(descriptors, unwanted=(control, caller))
            for descriptor in descriptors:
                os.close(descriptor)
            channel.send(control, pickle.dumps(reply))


def _load(backend: Backend, path: list[str], modules: list[str]) -> bool:
    """Imports what a trial will need. Returns whether this process is still safe to fork."""
    sys.path[:] = path
    threads = threading.active_count()
    worker.import_all(modules)
    patches.note_fresh()
    return not backend.has_touched_driver() and threading.active_count() <= threads


def _fork(descriptors: list[int], unwanted: tuple[int, ...]) -> int:
    # keras-tuner collects garbage twice a build. Over all that is imported here that takes 0.4 s,
    # and copies every page that it walks.
    gc.freeze()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for descriptor in unwanted:
            os.close(descriptor)
        stdout, stderr, *rest = descriptors
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        gc.enable()
        worker.main(*rest)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
