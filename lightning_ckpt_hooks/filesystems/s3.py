"""A folder on S3, with parallel multipart uploads and copies. s3fs would send the parts one by one."""

import asyncio
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from lightning_ckpt_hooks.filesystems.base import SUFFIXES, Fill, SizedFill, Stat
from lightning_ckpt_hooks.filesystems.buckets import BucketStore
from lightning_ckpt_hooks.filesystems.retry import http_status

PART_BYTES, PARTS_IN_FLIGHT = 8 << 20, 4
COPIED_PART_BYTES, COPIES_IN_FLIGHT = 64 << 20, 10
"""A copy takes no memory here. botocore opens ten connections."""
_PLANNED_PARTS = 2000
"""S3 allows 10,000 parts. Planning for fewer leaves room for an underestimated size."""
_EQUAL_PARTS, _PARTS_PER_DOUBLING, _LARGEST_PART = 5000, 400, 5 << 30


class S3Store(BucketStore):
    def write(self, name: str, fill: Fill) -> None:
        size = fill.size if isinstance(fill, SizedFill) else 0
        with self._multipart(name, PARTS_IN_FLIGHT) as parts:
            stream = _PartWriter(parts, max(PART_BYTES, size // _PLANNED_PARTS))
            fill(stream)  # type: ignore[arg-type]
            stream.finish()

    def _copy_on_server(self, name: str, source: BucketStore, source_name: str) -> None:
        size = stat.size if (stat := source.stat(source_name)) else 0
        if size <= COPIED_PART_BYTES:
            return super()._copy_on_server(name, source, source_name)
        bucket, key, _ = self._fs.split_path(source._key(source_name))
        step = max(COPIED_PART_BYTES, size // _PLANNED_PARTS)
        with self._multipart(name, COPIES_IN_FLIGHT) as parts:
            for start in range(0, size, step):
                span = f"bytes={start}-{min(start + step, size) - 1}"
                parts.send("upload_part_copy", CopySource={"Bucket": bucket, "Key": key}, CopySourceRange=span)
            return parts.complete()

    @contextmanager
    def _multipart(self, name: str, most_in_flight: int) -> Iterator["_Parts"]:
        parts = _Parts(self._fs, self._key(name), most_in_flight)
        try:
            yield parts
        except BaseException:
            with suppress(Exception):
                parts.abort()
            raise
        finally:
            self._fs.invalidate_cache()

    def swap(self, name: str, data: bytes, seen: Stat | None) -> bool:
        bucket, key, _ = self._fs.split_path(self._key(name))
        condition = {"IfMatch": seen.version.partition(":")[2]} if seen else {"IfNoneMatch": "*"}
        try:
            self._fs.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)
        except OSError as error:
            if http_status(error) in (400, 501):  # This service has no conditional writes.
                return super().swap(name, data, seen)
            if http_status(error) in (409, 412) or (seen and isinstance(error, FileNotFoundError)):
                return False
            raise
        return True

    def clear_leftovers(self) -> None:
        super().clear_leftovers()
        with suppress(OSError):  # These calls need permissions that saving does not.
            self._abort_uploads()

    def _abort_uploads(self) -> None:
        bucket, _, prefix = self._key("").partition("/")
        found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in found.get("Uploads", []):
            key = upload["Key"]
            if key.endswith((*SUFFIXES, ".distcp")) and "/" not in key.removeprefix(prefix):
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])


class _Parts:
    """A multipart upload, which begins with its first part."""

    def __init__(self, fs: Any, path: str, most_in_flight: int) -> None:
        bucket, key, _ = fs.split_path(path)
        self._fs, self._most_in_flight = fs, most_in_flight
        self._where = {"Bucket": bucket, "Key": key}
        self._in_flight: deque[Future[Any]] = deque()
        self._done: list[dict[str, Any]] = []
        self.count = 0

    def send(self, method: str, **arguments: Any) -> None:
        if not self.count:
            self._where["UploadId"] = self._fs.call_s3("create_multipart_upload", **self._where)["UploadId"]
        if len(self._in_flight) == self._most_in_flight:
            self._collect()
        self.count += 1
        # On s3fs's own event loop: threads of ours would keep a process from exiting while a server hangs.
        request = self._fs._call_s3(method, **self._where, PartNumber=self.count, **arguments)
        self._in_flight.append(asyncio.run_coroutine_threadsafe(request, self._fs.loop))

    def put_whole(self, body: bytes) -> None:
        self._fs.call_s3("put_object", **self._where, Body=body)

    def complete(self) -> None:
        while self._in_flight:
            self._collect()
        self._fs.call_s3("complete_multipart_upload", **self._where, MultipartUpload={"Parts": self._done})

    def abort(self) -> None:
        for request in self._in_flight:
            request.cancel()
        if "UploadId" in self._where:
            self._fs.call_s3("abort_multipart_upload", **self._where)

    def _collect(self) -> None:
        answer = self._in_flight.popleft().result()
        answer = answer.get("CopyPartResult", answer)
        checksum = f"Checksum{self._fs.s3_additional_kwargs.get('ChecksumAlgorithm', 'SHA256').upper()}"
        own = {key: answer[key] for key in ("ETag", checksum) if key in answer}
        self._done.append({"PartNumber": len(self._done) + 1, **own})


class _PartWriter:
    """Parts are of one size, since some services refuse others. They grow only where there would be too many."""

    def __init__(self, parts: _Parts, part_bytes: int) -> None:
        self._parts, self._part_bytes = parts, part_bytes
        self._pieces: list[bytes] = []
        self._room = part_bytes

    def write(self, data: bytes) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            if not self._room:
                self._send()
            piece, rest = rest[: self._room], rest[self._room :]
            self._pieces.append(bytes(piece))
            self._room -= len(piece)
        return size

    def finish(self) -> None:
        if self._parts.count:
            self._send()
            self._parts.complete()
        else:
            self._parts.put_whole(b"".join(self._pieces))

    def _send(self) -> None:
        body, self._pieces = b"".join(self._pieces), []
        self._parts.send("upload_part", Body=body)
        doublings = max(self._parts.count - _EQUAL_PARTS, 0) // _PARTS_PER_DOUBLING
        self._room = min(self._part_bytes << doublings, _LARGEST_PART)
