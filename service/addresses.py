"""Which hosts are this machine, for the server and the client alike."""

import ipaddress


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
