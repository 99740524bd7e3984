"""A folder on S3, where an upload appears whole and needs no temporary name."""

from contextlib import suppress

from lightning_ckpt_hooks.storage.stores.base import SUFFIXES, Fill
from lightning_ckpt_hooks.storage.stores.fsspec_store import FsspecStore


class S3Store(FsspecStore):
    def create(self) -> None:
        """S3 has no folders, and `makedirs` would make a bucket out of a misspelt name."""

    def write(self, name: str, fill: Fill) -> None:
        # An upload is invisible until its commit. Without `autocommit=False`, closing the stream
        # after an error would publish the part that was written.
        stream = self._fs.open(self._key(name), "wb", autocommit=False)
        try:
            fill(stream)
            stream.close()
            stream.commit()
        except BaseException:
            with suppress(Exception):
                stream.discard()
            stream.closed = True
            raise

    def _copy_on_server(self, source_key: str, name: str) -> None:
        self._fs.cp_file(source_key, self._key(name))

    def clear_leftovers(self) -> None:
        super().clear_leftovers()
        with suppress(OSError):  # These calls need permissions that saving does not.
            self._abort_uploads()

    def _abort_uploads(self) -> None:
        bucket, _, prefix = self._key("").partition("/")
        found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in found.get("Uploads", []):
            key = upload["Key"]
            if key.endswith(SUFFIXES) and "/" not in key.removeprefix(prefix):
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])
