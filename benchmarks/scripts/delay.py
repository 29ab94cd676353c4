"""Relay HTTP to a port on loopback, and hold each request back: delay.py PORT SECONDS.

It prints its own port. Responses pass through the kernel without a copy, which needs Linux.
"""

import fcntl
import os
import re
import socket
import sys
import threading
import time
from contextlib import suppress

_REQUEST = re.compile(rb"[A-Z]+ /\S* HTTP/1\.1\r\n")
_PIPE_BYTES = 2**20


def relay_requests(client: socket.socket, server: socket.socket, delay: float) -> None:
    with suppress(OSError):
        while data := client.recv(_PIPE_BYTES):
            if _REQUEST.match(data):
                time.sleep(delay)
            server.sendall(data)
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def relay_responses(server: socket.socket, client: socket.socket) -> None:
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while waiting := os.splice(server.fileno(), inlet, _PIPE_BYTES):
            while waiting:
                waiting -= os.splice(outlet, client.fileno(), waiting)
    os.close(outlet)
    os.close(inlet)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def main(port: int, delay: float) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=relay_requests, args=(client, server, delay)).start()
        threading.Thread(target=relay_responses, args=(server, client)).start()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
