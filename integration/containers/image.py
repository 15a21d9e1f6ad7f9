"""An image of busybox, as an archive to import and from a registry on loopback."""

import base64
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BOX = "localhost/box:1"
OCI = "application/vnd.oci.image"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _tar(entries):
    """Each entry is a name, its bytes, and further fields of its header."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, data, fields in entries:
            header = tarfile.TarInfo(name)
            for field, value in {"size": len(data), "mode": 0o755, **fields}.items():
                setattr(header, field, value)
            tar.addfile(header, io.BytesIO(data))
    return archive.getvalue()


@cache
def _layer(groups, links=()):
    busybox = shutil.which("busybox")
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    return _tar(
        [
            *((name, b"", {"type": tarfile.DIRTYPE}) for name in ("bin", "etc")),
            ("tmp", b"", {"type": tarfile.DIRTYPE, "mode": 0o1777}),
            ("bin/busybox", Path(busybox).read_bytes(), {}),
            *(
                (f"bin/{name}", b"", {"type": tarfile.SYMTYPE, "linkname": "busybox"})
                for name in sorted(applets)
            ),
            ("etc/passwd", b"root:x:0:0::/:/bin/sh\nuser:x:1000:1000::/:/bin/sh\n", {}),
            ("etc/group", b"root:x:0:\nuser:x:1000:\n" + groups, {}),
            *((name, b"", {"type": tarfile.SYMTYPE, "linkname": target}) for name, target in links),
        ]
    )


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _config(layer):
    machine = subprocess.check_output(["uname", "-m"], text=True).strip()
    config = {
        "architecture": ARCHITECTURES.get(machine, machine),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["/bin/sleep", "86400"]},  # so that it serves as a pod's too
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    return json.dumps(config).encode()


def archive(name=BOX, groups=b"", links=()):
    """`groups` are more lines for its /etc/group, and `links` are pairs of a name and a target."""
    manifest = json.dumps([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]).encode()
    layer = _layer(groups, links)
    return _tar(
        [("manifest.json", manifest, {}), ("config.json", _config(layer), {}), ("layer.tar", layer, {})]
    )


class Registry(ThreadingHTTPServer):
    """Serves the image under any name, to one user. It answers only while `open` is set."""

    def __init__(self, username, password):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"localhost:{self.server_port}"
        self.authorization = "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()
        self.requests = []
        self.open = threading.Event()
        self.open.set()
        layer = _layer(b"")
        config = _config(layer)
        self.blobs = {_digest(data): data for data in (layer, config)}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": {"mediaType": f"{OCI}.config.v1+json", "digest": _digest(config), "size": len(config)},
            "layers": [{"mediaType": f"{OCI}.layer.v1.tar", "digest": _digest(layer), "size": len(layer)}],
        }
        self.manifest = json.dumps(manifest).encode()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may try TLS first, or hang up."""


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # a TLS handshake, for which no line's end would come
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        registry = self.server
        registry.requests.append(self.path)
        registry.open.wait()
        allowed = self.headers["Authorization"] == registry.authorization
        body = registry.blobs.get(self.path.rpartition("/")[2], registry.manifest) if allowed else b""
        self.send_response(200 if allowed else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
        self.send_header("Content-Length", len(body))
        self.send_header("Docker-Content-Digest", _digest(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
