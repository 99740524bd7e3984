"""A folder on S3, with parallel multipart uploads. s3fs would send the parts one by one."""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from lightning_ckpt_hooks.filesystems.base import SUFFIXES, Fill, SizedFill, Stat
from lightning_ckpt_hooks.filesystems.buckets import BucketStore
from lightning_ckpt_hooks.filesystems.retry import http_status

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
_PLANNED_PARTS = 2000
"""S3 allows 10,000 parts. Planning for fewer leaves room for an underestimated size."""


class S3Store(BucketStore):
    def write(self, name: str, fill: Fill) -> None:
        size = fill.size if isinstance(fill, SizedFill) else 0
        upload = _Upload(self._fs, self._key(name), max(PART_BYTES, size // _PLANNED_PARTS))
        try:
            fill(upload)  # type: ignore[arg-type]
            upload.finish()
        except BaseException:
            with suppress(Exception):
                upload.abort()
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


class _Upload:
    """All parts but the last are of one size, since some services refuse others."""

    def __init__(self, fs: Any, path: str, part_bytes: int) -> None:
        bucket, key, _ = fs.split_path(path)
        self._fs, self._part_bytes = fs, part_bytes
        self._where = {"Bucket": bucket, "Key": key}
        self._pieces: list[bytes] = []
        self._room = part_bytes
        self._in_flight: deque[Future[Any]] = deque()
        self._parts: list[dict[str, Any]] = []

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
        if "UploadId" not in self._where:
            self._fs.call_s3("put_object", **self._where, Body=b"".join(self._pieces))
            return
        self._send()
        while self._in_flight:
            self._collect()
        self._fs.call_s3("complete_multipart_upload", **self._where, MultipartUpload={"Parts": self._parts})

    def abort(self) -> None:
        for request in self._in_flight:
            request.cancel()
        if "UploadId" in self._where:
            self._fs.call_s3("abort_multipart_upload", **self._where)

    def _send(self) -> None:
        if "UploadId" not in self._where:
            self._where["UploadId"] = self._fs.call_s3("create_multipart_upload", **self._where)["UploadId"]
        if len(self._in_flight) == PARTS_IN_FLIGHT:
            self._collect()
        body, self._pieces, self._room = b"".join(self._pieces), [], self._part_bytes
        number = len(self._parts) + len(self._in_flight) + 1
        # On s3fs's own event loop: threads of ours would keep a process from exiting while a server hangs.
        request = self._fs._call_s3("upload_part", **self._where, PartNumber=number, Body=body)
        self._in_flight.append(asyncio.run_coroutine_threadsafe(request, self._fs.loop))

    def _collect(self) -> None:
        answer = self._in_flight.popleft().result()
        checksum = f"Checksum{self._fs.s3_additional_kwargs.get('ChecksumAlgorithm', 'SHA256').upper()}"
        own = {key: answer[key] for key in ("ETag", checksum) if key in answer}
        self._parts.append({"PartNumber": len(self._parts) + 1, **own})
