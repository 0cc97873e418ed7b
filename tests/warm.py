"""A pytest plug-in that forks kernels and sweep workers from a process that has imported torch.

Importing it takes seconds, and the tests start about a hundred Pythons. Only other packages are
imported beforehand, so each child still meets this one afresh. `helpers.python` starts an ordinary
process, and so does everything outside Linux, where forking after those imports is not safe.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from itertools import dropwhile
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryFile

import pytest

IMPORTED = [
    "ipykernel.kernelapp",
    "ipywidgets",
    "pydantic.main",
    "pytest",
    "seaborn",
    "torchvision.transforms.v2",
]
INLINE = "module://matplotlib_inline.backend_inline"
SEARCHED = list(sys.path)
"""Before any test has added to it. A child must find a plug-in by itself."""

gc.set_threshold(50_000)  # Importing and tracing make millions of objects, and few are garbage.


class Forked:
    """`Popen` of `python -m` or `python -c`, in a session of its own."""

    def __init__(self, command, *, stdin=None, stdout=None, stderr=None, cwd=None, env=None, **_):
        assert command[0] == sys.executable
        theirs = []
        for number, (name, given) in enumerate(
            {"stdin": stdin, "stdout": stdout, "stderr": stderr}.items()
        ):
            setattr(self, name, None)
            if given == subprocess.PIPE:
                ours, other = os.pipe()[:: 1 if number else -1]
                setattr(self, name, os.fdopen(ours, "rb" if number else "wb"))
            else:
                other = os.dup(number if given is None else given.fileno())
            theirs.append(Connection(other))
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(IMPORTED)
        begun, signal = context.Pipe(duplex=False)
        arguments = list(dropwhile(lambda each: each not in ("-m", "-c"), map(str, command)))
        setting = (dict(env or os.environ), SEARCHED, cwd or Path.cwd(), theirs, signal)
        self.process = context.Process(target=_become, args=(arguments, *setting), daemon=True)
        self.process.start()
        for each in (*theirs, signal):
            each.close()
        with begun:
            self.pid = begun.recv()  # Until then, a signal to its group would reach the tests.

    def poll(self):
        return self.process.exitcode

    def wait(self):
        self.process.join()
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
            stream.close()
        self.wait()


Popen = Forked if sys.platform == "linux" else subprocess.Popen


def _become(arguments, environment, searched, folder, streams, signal):
    gc.freeze()
    os.setsid()
    signal.send(os.getpid())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), *searched]
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    # A kernel asks for this through the environment, which matplotlib has already read.
    sys.modules["matplotlib"].rcParams["backend"] = INLINE
    option, *sys.argv = arguments
    sys.stdin = os.fdopen(0, closefd=False)
    if option == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        exec(sys.argv[0], {"__name__": "__main__"})


def python(*arguments, **options):
    """As `helpers.python`, for a test that is not about what a process imports."""
    with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
        code = Popen([sys.executable, *arguments], stdout=output, stderr=errors, **options).wait()
        for file in (output, errors):
            file.seek(0)
        return subprocess.CompletedProcess(arguments, code, output.read(), errors.read())


def pytest_configure(config):
    config.add_cleanup((patch := pytest.MonkeyPatch()).undo)
    patch.setattr("jupyter_client.launcher.Popen", Popen)
