"""Distributes training over devices and processes, as `DeviceOptions` requests."""

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from typing import NoReturn, cast

import jax
from jax.experimental import multihost_utils

from dscrf_jax.batching.devices import Devices, mesh_of
from dscrf_jax.cli._options import DeviceOptions
from dscrf_jax.errors import DscrfError, InputError

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def resolve_devices(options: DeviceOptions) -> Devices:
    """Returns the estimators' `devices` argument."""
    if options.devices is None:
        return "all" if options.distributed or options.coordinator else None
    devices = cast(Devices, int(options.devices) if options.devices.isdecimal() else options.devices.lower())
    mesh_of(devices)  # Validates it here, where the error is not attributed to the training file.
    return devices


def is_primary_process() -> bool:
    """Returns whether this is the process that saves the model and prints the results."""
    return jax.process_index() == 0


@contextlib.contextmanager
def join_processes(options: DeviceOptions) -> Iterator[None]:
    """Runs the block in a distributed job, if the options request one. It must precede every other use of JAX."""
    _check_coordinator_flags(options)
    if options.coordinator is None and not options.distributed:
        yield
        return
    _initialize_distributed(options)
    saved_stdout_descriptor = os.dup(_STDOUT_DESCRIPTOR)
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)  # Gloo logs to standard output, which is reserved for results.
    try:
        # After this first collective operation, a process detects immediately that another has exited.
        multihost_utils.sync_global_devices("joined")
        yield
        os.dup2(saved_stdout_descriptor, _STDOUT_DESCRIPTOR)
        os.close(saved_stdout_descriptor)
    except KeyboardInterrupt:
        _abort_process("interrupted")
    except DscrfError as error:
        _abort_process(str(error))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        resume_hint = "with --checkpoint, the same commands resume"
        _abort_process(f"training stopped, probably because another process did; {resume_hint}: {error}")


def _check_coordinator_flags(options: DeviceOptions) -> None:
    if options.coordinator is None or options.processes is None or options.process_id is None:
        if options.bind_address is not None:
            raise InputError("--bind_address requires --coordinator, --processes and --process_id")
        if (options.coordinator, options.processes, options.process_id) != (None, None, None):
            raise InputError("--coordinator, --processes and --process_id must be given together")
        return
    if options.process_id >= options.processes:
        raise InputError(f"--process_id must be less than --processes ({options.processes}), got {options.process_id}")
    if not options.coordinator.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator must be HOST:PORT, got {options.coordinator!r}")


def _initialize_distributed(options: DeviceOptions) -> None:
    coordinator = options.coordinator
    bind_address = None
    if coordinator is not None and options.process_id == 0:
        coordinator, bind_address = _choose_addresses(coordinator, options.bind_address)
    jax.config.update("jax_enable_preemption_service", False)  # That service would catch SIGTERM and keep running.
    try:
        jax.distributed.initialize(
            coordinator, options.processes, options.process_id, coordinator_bind_address=bind_address
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other processes: {error}. Outside a cluster, pass --coordinator") from None


def _choose_addresses(coordinator: str, bind_host: str | None) -> tuple[str, str]:
    """Returns the HOST:PORT that process 0 connects to, and the one that it listens on.

    Without an explicit bind address, JAX would listen on every interface.
    """
    host, _, port = coordinator.rpartition(":")
    if not 0 < int(port) < 2**16:
        raise InputError(f"the port of --coordinator must be from 1 to 65535, got {port}")
    if bind_host is None:
        _check_coordinator_host(host.strip("[]"))
        return coordinator, coordinator
    try:
        ip_address = ipaddress.ip_address(bind_host.strip("[]"))
    except ValueError:
        raise InputError(f"--bind_address must be an IP address without a port, got {bind_host!r}") from None
    bind_address = f"[{ip_address}]:{port}" if ip_address.version == 6 else f"{ip_address}:{port}"
    connect_address = coordinator if ip_address.is_unspecified else bind_address
    return connect_address, bind_address


def _check_coordinator_host(host: str) -> None:
    """Rejects a host name that resolves only to loopback addresses, as a machine's own name does on Debian."""
    try:
        address_records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve the host {host!r} of --coordinator: {error}") from None
    addresses = sorted({str(socket_address[0]) for *_, socket_address in address_records})
    is_ip_literal_or_localhost = host in addresses or "localhost" in host.lower()
    if not is_ip_literal_or_localhost and all(ipaddress.ip_address(address).is_loopback for address in addresses):
        raise InputError(
            f"the host {host!r} of --coordinator resolves to the loopback address {addresses[0]} here, which other "
            "machines cannot reach. Pass --bind_address with this machine's network address, or correct /etc/hosts; "
            "on one machine, use localhost"
        )


def _abort_process(message: str) -> NoReturn:
    """Exits without running exit handlers, in which JAX would wait for minutes for the other processes."""
    print(f"dscrf: {message}", file=sys.stderr, flush=True)
    os._exit(1)
