"""Restrict the sockets of every Python subprocess of these tests to loopback addresses."""

import socket
import sys

LOOPBACK_HOSTS = {"127.0.0.1", "::1", "localhost", socket.gethostname()}


def _reject_non_loopback_address(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        _, address = arguments
        if isinstance(address, tuple) and address[0] not in LOOPBACK_HOSTS:
            raise RuntimeError(f"{event} to {address}, which is not on loopback")


sys.addaudithook(_reject_non_loopback_address)
