"""Finds the authorities that the caller trusts, and gives commands those and the sandbox's own."""

import contextlib
import glob
import os
import re
import ssl
from collections.abc import Mapping

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from sandboxd.hostfs.snapshot import FsSnapshot, error_for
from sandboxd.policy.load import builtin_data
from sandboxd.policy.resolve import BUNDLE
from sandboxd_api.errors import SetupError

MAX_BUNDLE_BYTES = 4 << 20  # a system's has a twentieth of that
_JAVA_STORE = "ca-certificates.p12"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----")


def roots(environment: Mapping[str, str], folder: str) -> list[bytes]:
    """Each certificate in PEM, and nothing else that their files hold. $SSL_CERT_FILE replaces the system's."""
    data = builtin_data("_http.toml")
    names = [environment[name] for name in data["bundle_variables"] if environment.get(name)]
    if not environment.get("SSL_CERT_FILE"):
        names += [*data["bundles"], ssl.get_default_verify_paths().openssl_cafile]
    for hashed in filter(None, environment.get("SSL_CERT_DIR", "").split(":")):
        names += glob.glob(glob.escape(os.path.join(folder, hashed)) + "/*.[0-9]")
    disk = FsSnapshot()
    bodies: dict[bytes, None] = {}
    for path in dict.fromkeys(disk.real(os.path.join(folder, name)) for name in names):
        try:
            text = disk.read(path, MAX_BUNDLE_BYTES) if disk.kind(path) == "file" else b""
        except OSError as error:
            raise error_for(error, SetupError)(
                f"cannot read the certificate authorities in {path}: {error.strerror}"
            ) from None
        bodies |= dict.fromkeys(b"\n".join(body.split()) for body in _CERTIFICATE.findall(text))
    return [b"-----BEGIN CERTIFICATE-----\n%s\n-----END CERTIFICATE-----\n" % body for body in bodies]


def files(trusted: list[bytes], own: x509.Certificate) -> dict[str, bytes]:
    """By their names. Java reads no PEM."""
    parsed = [own]
    for text in trusted:
        with contextlib.suppress(ValueError):
            parsed.append(x509.load_pem_x509_certificate(text))
    entries = [pkcs12.PKCS12Certificate(each, b"%d" % number) for number, each in enumerate(parsed)]
    return {
        BUNDLE: b"".join([own.public_bytes(serialization.Encoding.PEM), *trusted]),
        _JAVA_STORE: pkcs12.serialize_java_truststore(entries, serialization.NoEncryption()),
    }


def variables(folder: str, others: Mapping[str, str]) -> dict[str, str]:
    """Points each toolchain at `files`, which commands find in `folder`."""
    java = f"-Djavax.net.ssl.trustStore={folder}/{_JAVA_STORE} -Djavax.net.ssl.trustStoreType=PKCS12"
    options = {"JAVA_TOOL_OPTIONS": f"{others.get('JAVA_TOOL_OPTIONS', '')} {java}".strip()}
    return dict.fromkeys(builtin_data("_http.toml")["bundle_variables"], f"{folder}/{BUNDLE}") | options
