"""Two hosts on one machine: network namespaces joined by a wire, and to nothing else."""

import subprocess
from contextlib import ExitStack, contextmanager

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")
INTERFACES = ("wire0", "wire1")
_NEW_USER = ("unshare", "--user", "--map-root-user")


class Hosts:
    def __init__(self, stack):
        self._holders = []
        self._hold(stack, *_NEW_USER, "--net")
        self._hold(stack, *self._enter(0), "unshare", "--net")
        peer = ("peer", "name", INTERFACES[1], "netns", str(self._holders[1].pid))
        self._run(0, "ip", "link", "add", INTERFACES[0], "type", "veth", *peer)
        for host, (address, interface) in enumerate(zip(ADDRESSES, INTERFACES, strict=True)):
            self._run(host, "ip", "address", "add", f"{address}/30", "dev", interface)
            for name in ("lo", interface):
                self._run(host, "ip", "link", "set", name, "up")

    def on(self, host):
        """Goes before a command. A user namespace of its own hides the other host's memory."""
        return [*self._enter(host), *_NEW_USER, "env", f"GLOO_SOCKET_IFNAME={INTERFACES[host]}"]

    def set_wire(self, state):
        """While it is "down", packets are lost and no connection is told."""
        for host, interface in enumerate(INTERFACES):
            entry = (ADDRESSES[1 - host], "dev", interface)
            if state == "down":
                self._run(host, "ip", "neighbour", "replace", *entry, "lladdr", "02:00:00:00:00:00")
            else:
                self._run(host, "ip", "neighbour", "delete", *entry)

    def _enter(self, host):
        target = f"--target={self._holders[host].pid}"
        return ["nsenter", target, "--user", "--net", "--preserve-credentials"]

    def _hold(self, stack, *command):
        """A namespace lasts as long as a process in it. This one ends with its input."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = stack.enter_context(subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes))
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().decode().strip())
        self._holders.append(holder)

    def _run(self, host, *command):
        done = subprocess.run([*self._enter(host), *command], capture_output=True, check=False)
        if done.returncode:
            raise OSError(done.stderr.decode().strip())


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        try:
            hosts = Hosts(stack)
        except OSError as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield hosts
