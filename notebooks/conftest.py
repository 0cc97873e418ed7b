"""nbval compares outputs, and training says when it resumes a run or waits for one.

So each process of pytest gives its notebooks a new run store.
"""

import os
import tempfile

import pytest

STORE = tempfile.TemporaryDirectory()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    os.environ["MBDG_HOME"] = STORE.name
