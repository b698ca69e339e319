"""A local stand-in for Slack."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

SECRET = "T0SECRET0"


@contextmanager
def webhook_server():
    """Answers with its `statuses` in turn, then 200; 0 drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.statuses.pop(0) if server.statuses else 200
            if status == 200:
                server.texts.append(body["text"])
            if status:
                self.send_response(status)
                self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.statuses, server.texts = [], []
    server.url = f"http://me:{SECRET}@127.0.0.1:{server.server_port}/services/{SECRET}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
