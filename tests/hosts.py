"""Hosts that are network namespaces, on a bridge inside one more that has no way out."""

import subprocess

from tests.support import Fabric

CONTROLLER = "10.77.0.1"


class Hosts(Fabric):
    """Commands run in the controller's namespace, unless they name a host."""

    def __init__(self, folder, addresses, **settings):
        super().__init__(folder, **settings)
        self.holders = {name: self._new_namespace() for name in ("controller", *addresses)}
        self._ip(
            "controller", "link add br0 type bridge", f"addr add {CONTROLLER}/24 dev br0", "link set br0 up"
        )
        for host, address in addresses.items():
            pair = f"link add {host} type veth peer name eth0 netns {self.holders[host].pid}"
            self._ip("controller", pair, f"link set {host} master br0 up")
            self._ip(host, f"addr add {address}/24 dev eth0", "link set eth0 up")
            subprocess.run([*self.enter(host), "hostname", host], check=True)

    def enter(self, name):
        return ["nsenter", "-t", str(self.holders[name].pid), "-n", "-u"]

    def start(self, *args, program="stepwire", host="controller", **options):
        return super().start(*self.enter(host)[1:], program, *args, program="nsenter", **options)

    def close(self):
        try:
            super().close()
        finally:
            for process in self.holders.values():
                process.kill()
                process.communicate()

    def _new_namespace(self):
        holder = subprocess.Popen(
            ["unshare", "-n", "-u", "sh", "-c", "ip link set lo up; echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        holder.stdout.readline()
        return holder

    def _ip(self, name, *commands):
        subprocess.run(
            [*self.enter(name), "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True
        )
