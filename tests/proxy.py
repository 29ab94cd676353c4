"""A relay between an HTTP client and a server on loopback, which counts and can cut the line."""

import math
import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass

_REQUEST = re.compile(rb"([A-Z]+ /\S*) HTTP/1\.1\r\n")


@dataclass
class _Cut:
    request: str
    side: str
    after: int
    times: float


class Proxy:
    """Listens on `port`.

    Attributes:
        fetched: the bytes that the server sent, headers included.
        sent: likewise, those that the clients sent.
        requests: the method and path of each request.
    """

    def __init__(self, port):
        self._upstream = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.fetched, self.sent, self.requests, self.cuts, self._cut = 0, 0, [], 0, None

    def cut(self, request, side, after=0, times=math.inf):
        """Hang up so many bytes into each "request" that matches, or into its "response"."""
        self._cut = _Cut(request, side, after, times)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        _hang_up(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._upstream))
                self._sockets += [client, server]
                left = {"request": math.inf, "response": math.inf}
                for ends in ((client, server, "request"), (server, client, "response")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(*ends, left), daemon=True).start()

    def _relay(self, source, target, side, left):
        with suppress(OSError):
            while data := source.recv(2**18):
                with self._lock:
                    if side == "response":
                        self.fetched += len(data)
                    else:
                        self.sent += len(data)
                        if match := _REQUEST.match(data):
                            self._begin(match[1].decode(), left)
                    left[side] -= len(data)
                    is_cut = left[side] < 0
                    self.cuts += is_cut
                target.sendall(data[: left[side]] if is_cut else data)
                if is_cut:
                    break
        _hang_up(source, target)

    def _begin(self, request, left):
        self.requests.append(request)
        left.update(request=math.inf, response=math.inf)
        if (cut := self._cut) and cut.times and re.search(cut.request, request):
            cut.times -= 1
            left[cut.side] = cut.after


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
