"""A web server and an S3 server on loopback, each with a record of its requests."""

import http.server
import io
import json
import logging
import re
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

SECRET = "made-up-s3cret"


class _Handler(http.server.SimpleHTTPRequestHandler):
    """Python's own file server, which the `settings` of its server can improve or break."""

    def send_head(self):
        settings, path = self.server.settings, Path(self.translate_path(self.path))
        if settings.status:
            return self.send_error(settings.status)
        if busy := next(settings.statuses, None):
            self.send_response(busy)
            self.send_header("Retry-After", "0")
            return self.end_headers()
        if not path.is_file():
            return super().send_head()
        body, status = path.read_bytes(), 200
        if settings.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            body, status = body[int(asked[1]) : int(asked[2]) + 1], 206
        settings.sent_bytes += len(body) * (self.command == "GET")
        self.send_response(status)
        if settings.tells_size:
            self.send_header("Content-Length", str(len(body)))
        if settings.tells_stamp:
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            settings.downloads.append(self.path)
            settings.authorization = self.headers.get("Authorization")
        breaks = len(body) > 100 and len(settings.downloads) > settings.whole_downloads
        return io.BytesIO(body[: len(body) // 2] if breaks else body)

    def log_message(self, *message):
        pass


class _HubHandler(_Handler):
    """As much of the Hugging Face hub as its file system needs, for the one data set owner/name."""

    def send_head(self):
        route, folder = unquote(urlsplit(self.path).path), Path(self.directory)
        if "/resolve/main/" in route:
            self.path = route.partition("/resolve/main")[2]
            return super().send_head()
        answer = {"id": "owner/name"}
        if "/tree/main" in route:
            self.server.settings.listings += 1
            answer = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": str(path.stat().st_mtime_ns)}
                for path in sorted(folder.iterdir())
            ]
        self.send_response(200)
        self.end_headers()
        return io.BytesIO(json.dumps(answer).encode())


@contextmanager
def _running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def web_server(folder, *, as_hub=False):
    """Serves the folder. After `whole_downloads`, each connection is closed halfway through."""
    handler = _HubHandler if as_hub else _Handler
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(folder)))
    server.handle_error = lambda *request: None  # a client may hang up once it has read enough
    server.settings = SimpleNamespace(
        ranges=True, tells_size=True, tells_stamp=True, status=None, whole_downloads=float("inf"), downloads=[]
    )
    vars(server.settings).update(statuses=iter(()), listings=0, sent_bytes=0)
    with _running(server) as host:
        server.settings.url = f"http://{host}"
        yield server.settings


@contextmanager
def s3_server():
    """moto's S3, with made-up credentials and an endpoint in `options`, so that no client looks for others."""
    import s3fs
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    application, settings = create_backend_app("s3"), SimpleNamespace(downloads=[], refuses=False, drops=False)

    def recorded(request, respond):
        if settings.refuses:
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [f"<Error><Code>InvalidAccessKeyId</Code><Message>Unknown: {SECRET}</Message></Error>".encode()]
        if request["REQUEST_METHOD"] == "GET" and "list-type" not in request["QUERY_STRING"]:
            settings.downloads.append(request["PATH_INFO"])
            if settings.drops:
                return [b"".join(application(request, respond))[:100]]
        return application(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _running(make_server("127.0.0.1", 0, recorded, threaded=True)) as host:
        login = {"key": f"id-{SECRET}", "secret": SECRET}
        settings.options = {**login, "endpoint_url": f"http://{host}", "client_kwargs": {"region_name": "us-east-1"}}
        client = s3fs.S3FileSystem(**settings.options, skip_instance_cache=True)
        client.call_s3("create_bucket", Bucket="bucket")

        def upload(folder):
            for path in filter(Path.is_file, folder.rglob("*")):
                client.pipe_file(f"bucket/{folder.name}/{path.relative_to(folder)}", path.read_bytes())
            return f"s3://bucket/{folder.name}"

        settings.upload = upload
        yield settings
