"""Who may ask: the address that is listened on, the Host header and the token."""

import base64
import binascii
import hmac
import ipaddress
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from laggard.errors import UsageError

TOKEN_VARIABLE = "LAGGARD_TOKEN"


@dataclass(frozen=True)
class Access:
    names: frozenset[str]
    # Whether it listens beyond this machine.
    exposed: bool
    token: bytes | None

    @classmethod
    def of(cls, address: str, token: str | None, names: Iterable[str]) -> "Access":
        """`names` are those by which clients may call the server, beside its own."""
        exposed, token = not is_loopback(address), (token or "").strip()
        if exposed and not token:
            raise UsageError(
                f"anyone who can reach {address or 'this machine'} could read every job; set "
                f"${TOKEN_VARIABLE} to listen on an address other than 127.0.0.1"
            )
        own = [address, socket.gethostname()] if exposed else []
        known = frozenset(filter(None, map(host_name, ["localhost", *own, *names])))
        return cls(known, exposed, token.encode(errors="surrogateescape") or None)

    def knows_host(self, header: str) -> bool:
        """Another site can point its own name at this server, but not an IP address."""
        name = host_name(header)
        if name in self.names or is_loopback(name):
            return True
        return self.exposed and _ip_address(name) is not None

    def admits(self, authorization: str) -> bool:
        """The token comes as a bearer token or, from a browser, as the password of any user."""
        if self.token is None:
            return True
        scheme, _, text = authorization.strip().partition(" ")
        given = text.strip().encode("latin-1", "replace")
        if scheme.lower() == "basic":
            try:
                given = base64.b64decode(given, validate=True).partition(b":")[2]
            except binascii.Error:
                return False
        elif scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(given, self.token)


def host_name(host_and_port: str) -> str:
    """Empty for anything but a name or an address, with or without a port."""
    try:
        parts = urlsplit(f"//{host_and_port}")
    except ValueError:
        return ""
    plain = parts.netloc == host_and_port and "@" not in host_and_port
    return (parts.hostname or "").rstrip(".") if plain else ""


def is_loopback(name: str) -> bool:
    address = _ip_address(name)
    return name == "localhost" or (address is not None and address.is_loopback)


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
