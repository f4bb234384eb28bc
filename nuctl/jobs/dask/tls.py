"""The TLS key that authenticates a driver and its workers, and the settings that disable HTTP."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed.security import Security

from nuctl.jobs.run_directory import CERTIFICATE_FILE, KEY_FILE, KEYS_DIRECTORY, remove_keys

# dask's HTTP server has no TLS and cannot be disabled, so it is bound to loopback and has no routes.
HTTP_ADDRESS = "127.0.0.1:0"
NO_HTTP_ROUTES: dict[str, object] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
# Applied both before and after the current time. A certificate from dask is valid only from its creation,
# so a node whose clock is behind rejects it.
CERTIFICATE_VALIDITY = timedelta(days=365)


@contextmanager
def create_temporary_keys(run_directory: Path) -> Iterator[Security]:
    """Write an owner-only key and certificate to the shared `run_directory`, and delete them on exit."""
    (run_directory / KEYS_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
    try:
        for path, pem in zip((CERTIFICATE_FILE, KEY_FILE), _generate_certificate(), strict=True):
            (run_directory / path).touch(mode=0o600)
            (run_directory / path).write_bytes(pem)
        yield read_keys(run_directory)
    finally:
        remove_keys(run_directory)


def _generate_certificate() -> tuple[bytes, bytes]:
    """Return a self-signed certificate and its private key, both as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=nuctl")
    valid_from, valid_until = now - CERTIFICATE_VALIDITY, now + CERTIFICATE_VALIDITY
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), valid_from, valid_until
    ).sign(key, hashes.SHA256())
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM), key_pem


def read_keys(run_directory: Path) -> Security:
    """Return a dask Security that uses the run's certificate as CA and for every role."""
    certificate_path, key_path = str(run_directory / CERTIFICATE_FILE), str(run_directory / KEY_FILE)
    paths = {"tls_ca_file": certificate_path}
    for role in ("client", "scheduler", "worker"):
        paths |= {f"tls_{role}_cert": certificate_path, f"tls_{role}_key": key_path}
    return Security(require_encryption=True, **paths)
