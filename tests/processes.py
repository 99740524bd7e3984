"""Run scripts as a user would, with a time limit, and leave no process behind."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.ranks import HANG_SECONDS, kill_group


def add_to_python_path(folder):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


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


def run(*command, python=sys.executable, timeout=HANG_SECONDS):
    with started(*command, python=python) as process:
        output, _ = process.communicate(timeout=timeout)
    assert process.returncode == 0, output
    return output


@contextmanager
def forked(script, *arguments):
    """A script that starts with this process's imports. The ranks that Lightning starts for it are new interpreters."""

    def main():
        os.setpgid(0, 0)
        add_to_python_path(Path(__file__).parent.parent)
        sys.argv = [os.path.abspath(script), *map(str, arguments)]
        runpy.run_path(sys.argv[0], run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        kill_group(process.pid)
        process.kill()
        process.join()
