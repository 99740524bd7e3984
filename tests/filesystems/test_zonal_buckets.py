"""With the real gcsfs, anonymous, against an empty server on loopback."""

import http.server
import threading

import fsspec
import pytest

from lightning_ckpt_hooks import CheckpointMirror, IntervalCheckpoint
from tests.kit import at, crash, fit


class Empty(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if "/o/" in self.path else 200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *args):
        pass


@pytest.fixture
def zonal(monkeypatch):
    gcsfs = pytest.importorskip("gcsfs.extended_gcsfs")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        options = {"token": "anon", "project": "none", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setitem(fsspec.config.conf, "gs", options)

        async def layout(self, bucket):  # Google's answer comes over gRPC with TLS.
            return gcsfs.BucketLayout(gcsfs.StorageClass.RAPID, gcsfs.CachingTier.NONE, gcsfs.NamespaceLayout.UNKNOWN)

        monkeypatch.setattr(gcsfs.ExtendedGcsFileSystem, "_get_bucket_layout", layout)
        yield "gs://zonal/run"
        server.shutdown()


@pytest.mark.parametrize("as_mirror", [False, True])
def test_a_zonal_bucket_is_refused_before_the_first_step(zonal, as_mirror):
    savers = [IntervalCheckpoint("ckpts"), CheckpointMirror(zonal)] if as_mirror else [IntervalCheckpoint(zonal)]
    with pytest.raises(OSError, match=r"Cannot save to gs://zonal/run: It is a zonal \(Rapid\) bucket"):
        fit(*savers, at("on_train_batch_start", crash), max_epochs=1)
