"""The proxy of the environment, which as a rule is there for downloads and reaches no store."""

from urllib.request import getproxies, proxy_bypass

from pyxfer.metadata._backend import StoreSettings, is_loopback


def proxy_for(location: StoreSettings, host: str) -> str | None:
    """How messages name the proxy to try for a host that cannot be reached directly, if any."""
    proxies = getproxies()
    scheme = next((s for s in ("https" if location.tls else "http", "all") if s in proxies), None)
    if not scheme or is_loopback(host) or proxy_bypass(host):
        return None
    address = proxies[scheme].rpartition("@")[2].rpartition("://")[2].rstrip("/")  # not its login
    return f"the proxy {address} of {scheme}_proxy"
