"""Choose the IPv4 addresses on which a driver and its workers listen."""

import math
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

from distributed.utils import get_ip_interface

from nuctl.errors import InputError
from nuctl.jobs.cluster import Cluster
from nuctl.jobs.slurm import commands as slurm

MAX_NODE_LOOKUPS = 16  # each may be a DNS query, and a partition may have thousands of nodes
DISCARD_PORT = 9


def select_driver_addresses(cluster: Cluster) -> list[str]:
    """Return the local addresses at which the workers of `cluster` may reach the driver.

    Without `host` or `interface`, these are the source addresses of the routes to the compute nodes, or to
    the controller if no node's name resolves, followed by the hostname's address. The hostname alone may
    resolve to loopback or to an external interface, and a route alone may use a network that is filtered.
    """
    if cluster.host or cluster.interface:
        return [resolve_listen_address(cluster.host, cluster.interface)]
    nodes, hostname = slurm.list_node_addresses(cluster.partition), socket.gethostname()
    node_routes = _find_source_addresses(nodes[:: math.ceil(len(nodes) / MAX_NODE_LOOKUPS) or 1])
    addresses = node_routes or _find_source_addresses(slurm.list_controller_addresses())
    with suppress(InputError):
        addresses.append(resolve_listen_address(hostname, None))
    if external_addresses := [address for address in addresses if not ip_address(address).is_loopback]:
        return list(dict.fromkeys(external_addresses))
    if not addresses or (nodes and not node_routes):  # loopback serves only a node on this machine
        raise InputError(
            f"cannot find an IPv4 address of {hostname} that the compute nodes can reach; "
            "set `host` or `interface`, or use `detach=True`, which needs no network"
        )
    return addresses[:1]


def resolve_listen_address(host: str | None, interface: str | None) -> str:
    """Return the IP address of `interface`, or else of `host`, after checking that it binds."""
    name = interface or host
    try:
        with socket.create_server((get_ip_interface(name) if interface else name, 0)) as server:
            return server.getsockname()[0]
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot listen on {name}: {error}; specify an address or an interface of {socket.gethostname()}"
        ) from error


def _find_source_address(destination: str) -> str | None:
    """Return the local address of the route to `destination`, or None if it has no address or no route."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
            udp_socket.connect((destination, DISCARD_PORT))  # only consults the routing table
            return udp_socket.getsockname()[0]
    except OSError, ValueError:
        return None


def _find_source_addresses(destinations: Iterable[str]) -> list[str]:
    with ThreadPoolExecutor(MAX_NODE_LOOKUPS) as executor:  # a failing DNS query can take seconds
        return [address for address in executor.map(_find_source_address, destinations) if address]
