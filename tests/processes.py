"""Run scripts as a user would, with a time limit, and leave no process behind."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.ranks import kill_group


@contextmanager
def started(*command, python=sys.executable):
    arguments = [str(each) for each in (python, *command)]
    process = subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
        kill_group(process.pid)
        process.wait()


def run(*command, python=sys.executable, timeout=300, exit_code=0):
    with started(*command, python=python) as process:
        output, _ = process.communicate(timeout=timeout)
    assert process.returncode == exit_code, output
    return output
