"""The addresses that the command passes to JAX. The resolver and JAX's service are mocked, so no socket is opened."""

import socket

import jax
import pytest

from dscrf_jax import InputError
from dscrf_jax.cli._devices import join_processes
from dscrf_jax.cli._parser import parse_arguments
from dscrf_jax.cli.main import COMMANDS

HOST_ADDRESSES = {"first": "127.0.1.1", "localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "node": "192.0.2.1"}


class InitializeCalled(Exception):
    """Carries the arguments of the mocked `jax.distributed.initialize`."""


@pytest.fixture(autouse=True)
def mock_network(monkeypatch):
    def resolve_host(host, *_, **__):
        if host not in HOST_ADDRESSES:
            raise socket.gaierror("Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (HOST_ADDRESSES[host], 0))]

    def initialize(coordinator, *_, coordinator_bind_address):
        raise InitializeCalled(coordinator, coordinator_bind_address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)


def get_addresses(flags):
    """Returns the address that a process connects to, and the one that it binds to."""
    _, options = parse_arguments(COMMANDS, f"train --train=t --model=m --processes=2 --process_id=0 {flags}".split())
    with pytest.raises(InitializeCalled) as exception_info, join_processes(options):
        pass
    return exception_info.value.args


@pytest.mark.parametrize(
    ("flags", "expected_addresses"),
    [
        ("--coordinator=localhost:9", ("localhost:9", "localhost:9")),
        ("--coordinator=127.0.0.1:9", ("127.0.0.1:9", "127.0.0.1:9")),
        ("--coordinator=node:9", ("node:9", "node:9")),
        ("--coordinator=first:9 --bind_address=192.0.2.1", ("192.0.2.1:9", "192.0.2.1:9")),
        ("--coordinator=first:9 --bind_address=::", ("first:9", "[::]:9")),
        ("--coordinator=first:9 --bind_address=192.0.2.1 --process_id=1", ("first:9", None)),
    ],
)
def test_join_processes_chooses_connect_and_bind_addresses(flags, expected_addresses):
    assert get_addresses(flags) == expected_addresses


@pytest.mark.parametrize(
    ("flags", "message_pattern"),
    [
        ("--coordinator=first:9", r"'first'.*127\.0\.1\.1.*--bind_address"),
        ("--coordinator=absent:9", "cannot resolve the host 'absent'"),
        ("--coordinator=node:70000", "from 1 to 65535"),
        ("--coordinator=node", "--coordinator must be HOST:PORT"),
        ("--coordinator=node:9 --process_id=2", "--process_id must be less than --processes"),
        ("--coordinator=first:9 --bind_address=eth0", "must be an IP address"),
        ("--bind_address=127.0.0.1", "requires --coordinator"),
        ("", "must be given together"),
    ],
)
def test_join_processes_rejects_invalid_flags(flags, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        get_addresses(flags)
