import asyncio
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.servers import OFFLINE, PASSWORD, moto_server

os.environ.update(OFFLINE, OMP_NUM_THREADS="1")

import pytest
import torch
import tqdm
from lightning.fabric.utilities import registry

from lightning_ckpt_hooks.filesystems import retry
from tests.outage import Relay
from tests.processes import add_to_python_path
from tests.ranks import HANG_SECONDS

add_to_python_path(Path(__file__).with_name("startup"))
gc.set_threshold(20_000)  # A fit makes many objects, and little garbage.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
retry.PAUSES = 0.01, 0.02, 0.04
tqdm.tqdm.set_lock(threading.RLock())  # Forked ranks would share its own, which a killed one leaves locked.
if not torch.cuda.is_available():  # A CUDA build would refuse `ddp_fork` in our forked ranks, though it has no device.
    torch.cuda._is_in_bad_fork = lambda: False
if hasattr(registry, "entry_points"):  # Each new Trainer would read the metadata of every installed package.
    registry.entry_points = cache(registry.entry_points)

for name in "lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning":
    logging.getLogger(name).setLevel(logging.WARNING)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))  # So that no worker ends on a long test.
    for item in items:
        for needs in (mark.kwargs for mark in item.iter_markers("gpu")):
            if torch.cuda.device_count() < needs.get("count", 1):
                item.add_marker(pytest.mark.skip(reason=f"needs {needs.get('count', 1)} CUDA device(s)"))
            elif "real" in needs and "simulated_gpu" in sys.modules:
                item.add_marker(pytest.mark.skip(reason=f"simulated devices lack {needs['real']}"))


@pytest.fixture(scope="session", autouse=True)
def shared_imports():
    """What libraries import at their first use, which every forked rank would do again."""
    names = """
        networkx rich.progress rich.table s3fs tensorboard.compat.tensorflow_stub torch.utils.tensorboard
        torch.distributed.algorithms.ddp_comm_hooks torch.distributed.checkpoint.state_dict
        torch.distributed.elastic.multiprocessing torch.distributed.tensor.parallel
    """
    for name in names.split():
        with suppress(ImportError):
            importlib.import_module(name)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Or each forked rank would copy the whole heap at its first collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    """Each test runs in an empty folder, and leaves the environment and the signal handlers as they were."""
    monkeypatch.chdir(tmp_path)
    environment, handlers = dict(os.environ), {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    yield
    os.environ.clear()
    os.environ.update(environment)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("s3fs")  # The oldest fsspec that we support is tested without it.
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, own_directory):
    """The URL of a folder in a new bucket."""
    import fsspec

    os.environ["AWS_ENDPOINT_URL"] = s3_endpoint
    bucket = f"bucket-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}/run"


@pytest.fixture
def relay(s3, s3_endpoint, monkeypatch):
    """S3 is reached through this. Its client gives up at once, and leaves the retries to us."""
    import fsspec
    import s3fs

    made = Relay(int(s3_endpoint.rpartition(":")[2]))
    options = {"endpoint_url": f"http://127.0.0.1:{made.port}", "config_kwargs": {"retries": {"max_attempts": 0}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    yield made
    made.down()


@pytest.fixture
def sftp(tmp_path):
    asyncssh = pytest.importorskip("asyncssh")

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("test", PASSWORD)

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Server, server_host_keys=keys, sftp_factory=True)

    async def close(server):
        server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(listen(), loop).result(HANG_SECONDS)
    options = {"allow_agent": False, "look_for_keys": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(pytest.importorskip("fsspec").config.conf, "sftp", options)
        yield f"sftp://test:{PASSWORD}@127.0.0.1:{server.get_port()}{tmp_path}/ckpts"
    asyncio.run_coroutine_threadsafe(close(server), loop).result(HANG_SECONDS)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
