"""How often a resume on two ranks reads its file, and how a file goes to S3 and back. S3 is moto, on loopback."""

import asyncio
import os
import tempfile
import time
from collections import Counter

import fsspec
import psutil
import s3fs

from benchmarks.report import Figure, ms
from benchmarks.workload import Transformer
from lightning_ckpt_hooks import IntervalCheckpoint
from lightning_ckpt_hooks.filesystems import s3
from lightning_ckpt_hooks.filesystems.locate import store_at
from tests.kit import trainer
from tests.ranks import on_ranks
from tests.servers import OFFLINE, moto_server

LATENCY = 0.2
"""Added to each request."""


def job(folder, steps):
    saver = IntervalCheckpoint(folder, every_n_epochs=0, save_final=steps == 1)
    trainer(saver, max_steps=steps).fit(Transformer(layers=4, stand_in=False), range(9), ckpt_path="last")


def watch_requests(latency=0.0):
    seen, original = Counter(), s3fs.S3FileSystem._call_s3

    async def call(self, method, *args, **kwargs):
        await asyncio.sleep(latency)
        answer = await original(self, method, *args, **kwargs)
        seen[method] += answer.get("ContentLength", 0)
        return answer

    s3fs.S3FileSystem._call_s3 = call
    return seen


def bytes_read(folder):
    """By both ranks, from the disk and from S3."""

    def work(rank):
        job(folder, 1)
        before, seen = psutil.Process().io_counters().read_chars, watch_requests()
        job(folder, 2)
        return (
            psutil.Process().io_counters().read_chars - before,
            seen["get_object"],
            store_at(folder).stat("last.ckpt").size,
        )

    read, downloaded, sizes = zip(*on_ranks(work, timeout=300), strict=True)
    return sum(read) / sizes[0], sum(downloaded) / sizes[0]


def upload_time(url, parts_in_flight):
    def work(rank):
        data, s3.PARTS_IN_FLIGHT = bytes(16 * s3.PART_BYTES), parts_in_flight
        watch_requests(LATENCY)
        start = time.perf_counter()
        store_at(url).write("file", lambda stream: stream.write(data))
        return time.perf_counter() - start

    return on_ranks(work, size=1, timeout=300)[0]


def figures(device):
    with tempfile.TemporaryDirectory() as folder:
        yield Figure("Reads of the file for a resume on two ranks", bytes_read(folder)[0], "", 2.2)
    with moto_server() as endpoint:
        os.environ.update(OFFLINE, AWS_ENDPOINT_URL=endpoint)
        on_ranks(lambda rank: fsspec.filesystem("s3").mkdir("bucket"), size=1)
        yield Figure(
            "Downloads of the file for a resume from S3 on two ranks", bytes_read("s3://bucket/run")[1], "", 1.01
        )
        several, one = (upload_time("s3://bucket/parts", each) for each in (s3.PARTS_IN_FLIGHT, 1))
        yield Figure(
            "Upload of 16 parts, 0.2 s a request / one part at a time", several / one, f"{ms(several)} / {ms(one)}"
        )
