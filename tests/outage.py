"""A relay on loopback in front of a test's server, which can be cut."""

import selectors
import socket
import subprocess
import sys
from contextlib import suppress

from tests.ranks import free_port


class Relay:
    """A process of its own, so that forked ranks hold none of its sockets."""

    def __init__(self, server_port):
        self.port, self._server_port = free_port(), server_port
        self.up()

    def up(self):
        command = [sys.executable, "-m", "tests.outage", str(self.port), str(self._server_port)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=__file__.rpartition("tests")[0])
        self._process.stdout.readline()

    def down(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


def serve(port, server_port):
    listener, selector = socket.create_server(("127.0.0.1", port)), selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    print(flush=True)
    while True:
        for key, _ in selector.select():
            if key.fileobj is listener:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
                for end, other in ends, ends[::-1]:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(end, selectors.EVENT_READ, other)
            elif key.fileobj.fileno() >= 0:
                with suppress(OSError):
                    if data := key.fileobj.recv(1 << 16):
                        key.data.sendall(data)
                        continue
                for end in key.fileobj, key.data:
                    selector.unregister(end)
                    end.close()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
