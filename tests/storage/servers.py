"""A web server on loopback whose every answer a test chooses."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # S3's client waits for "100 Continue".

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.answer(self)
        self.send_response(status)
        self.send_header("Connection", "close")
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def answering(answer):
    """Serve the status, headers and body that `answer(request)` returns. Yields the port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def file_answer(request, data):
    """Answer as a server of static files does."""
    headers = {"ETag": f'"{hash(data)}"'}
    if "Range" not in request.headers:
        return 200, headers, data
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    body = data[first : last + 1]
    headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
    return 206, headers, body
