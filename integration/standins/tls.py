"""A cluster's internal certificate, made on the spot with the openssl command."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import grpc

from .messages import pb

DOMAIN = "crane.test"


@dataclass(frozen=True)
class Certificate:
    cert: str
    key: str
    ca: str = ""

    @classmethod
    def make(cls, *, issued=False, domain=DOMAIN):
        """Self-signed, or with `issued` signed by an authority of its own."""
        with tempfile.TemporaryDirectory() as directory:

            def request(name, *arguments):
                common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
                files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
                subprocess.run(
                    [*common.split(), *files, *arguments], cwd=directory, check=True, capture_output=True
                )
                return [Path(directory, f"{name}.{suffix}").read_text() for suffix in ("pem", "key")]

            names = ["-addext", f"subjectAltName=DNS:*.{domain}"]
            if not issued:
                return cls(*request("internal", *names))
            ca, _ = request("ca")
            issuer = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
            return cls(*request("internal", *names, *issuer), ca)

    def for_frame(self):
        certificates = {"cert_content": self.cert, "key_content": self.key, "ca_content": self.ca}
        return pb.Tls(use_tls=True, tls_certs=certificates, domain_suffix=DOMAIN)

    def server_credentials(self, *, mutual):
        roots = (self.ca or self.cert).encode() if mutual else None
        return grpc.ssl_server_credentials([(self.key.encode(), self.cert.encode())], roots, mutual)
