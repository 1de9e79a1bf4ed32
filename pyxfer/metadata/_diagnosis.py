"""Tells a store that is down, and may come back, from one that cannot work as it is set up."""

import contextlib
import socket
import ssl

from pyxfer.metadata._backend import NotReadyError, StoreSettings, UnusableError

_PROBE_TIMEOUT = 0.5


def lasting_cause(location: StoreSettings, error: Exception, has_answered: bool) -> str | None:
    """Why no retry would help, with the remedy. None if one might."""
    if isinstance(error, NotReadyError):
        return None
    text = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return (
            "its certificate is not trusted. Give its authority as ?ca_file=FILE, and use a host "
            f"that the certificate names ({text})"
        )
    if "_ALERT_" in text and any(word in text for word in ("CERTIFICATE", "_CA", "HANDSHAKE")):
        return f"it wants a client certificate that it trusts: give ?cert_file=&key_file= ({text})"
    if any(words in text for words in ("PEM lib", "KEY_VALUES_MISMATCH", "NO_CERTIFICATE_OR_CRL")):
        return f"ca_file, cert_file and key_file must be PEM files that belong together ({text})"
    spoken = set() if has_answered else {_speaks_tls(*at) for at in location.endpoints}
    if spoken - {None} == {not location.tls}:
        scheme = location.kind + "s" * (not location.tls)
        return f"it speaks {'no ' * location.tls}TLS, so write {scheme}://"
    return text if isinstance(error, UnusableError) else None


def _speaks_tls(host: str, port: int) -> bool | None:
    """None if it does not say. Nothing secret is sent, so no certificate is checked."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        plain = socket.create_connection((host, port), _PROBE_TIMEOUT)
    except (OSError, ValueError):
        return None
    try:
        with plain, context.wrap_socket(plain, server_hostname=host):
            return True
    except OSError as error:
        if "_ALERT_" in str(error):
            return True
    with (
        contextlib.suppress(OSError),
        socket.create_connection((host, port), _PROBE_TIMEOUT) as plain,
    ):
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n")
        answer = plain.recv(16)
        # A TLS server that was only slow answers 400, and Redis answers with an error.
        if answer.startswith((b"HTTP/", b"-")) and b" 400" not in answer:
            return False
    return None
