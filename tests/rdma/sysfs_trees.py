"""Builds sysfs trees of hosts with RDMA NICs and GPUs, for the `sysfs` setting."""

import ipaddress
import itertools
import os
from pathlib import Path

V1, V2 = "IB/RoCE v1", "RoCE v2"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def gid_text(address):
    """An address as sysfs spells it: eight groups, with IPv4 mapped into IPv6."""
    parsed = ipaddress.ip_address(address)
    if parsed.version == 4:
        parsed = ipaddress.IPv6Address(0xFFFF << 32 | int(parsed))
    return parsed.packed.hex(":", 2)


class Host:
    """A sysfs tree. A place on the PCIe tree is a host bridge's number, then a name for each
    switch on the way down, the first of which has a root port to itself."""

    def __init__(self, root):
        self.root = Path(root)
        self._buses = itertools.count(1)
        self._nics = itertools.count(1)
        self._switches = {}
        (self.root / "class/infiniband").mkdir(parents=True)

    def __fspath__(self):
        return str(self.root)

    __str__ = __fspath__

    def _below(self, parent):
        return parent / f"0000:{next(self._buses):02x}:00.0"

    def _port(self, place):
        """A new root port, or a new downstream port of the last switch."""
        if len(place) == 1:
            return self._below(self.root / f"devices/pci0000:{0xF0 + place[0]:02x}")
        if place not in self._switches:
            self._switches[place] = self._below(self._port(place[:-1]))
        return self._below(self._switches[place])

    def _pci_device(self, place, node, vendor, kind):
        device = self._below(self._port(place))
        for name, value in ("numa_node", node), ("vendor", vendor), ("class", kind):
            write(device / name, value)
        link(self.root / "bus/pci/devices" / device.name, device)
        if node >= 0:
            (self.root / f"devices/system/node/node{node}").mkdir(parents=True, exist_ok=True)
        return device

    def gpu(self, place=(0,), node=0):
        """Adds a GPU, and returns its PCI address."""
        return self._pci_device(place, node, "0x10de", "0x030200").name

    def nic(self, name, place=None, node=-1, *, gids=None, lid=None, port=1, mtu=4200, bond=0):
        """Adds a port: InfiniBand if it has a LID, else RoCE. `gids` maps an index to an address,
        or to (address, type); by default it is the table of a NIC with one IPv4 address."""
        number = next(self._nics)
        device = self.root / "class/infiniband" / name
        write(device / "node_type", "1: CA")
        if place:
            link(device / "device", self._pci_device(place, node, "0x15b3", "0x020700"))
        directory = device / f"ports/{port}"
        write(directory / "link_layer", "InfiniBand" if lid else "Ethernet")
        write(directory / "lid", hex(lid or 0))
        write(directory / "rate", "400 Gb/sec (4X NDR)")
        self.set_state(name, "4: ACTIVE", port)
        local, routed = f"fe80::{number:x}", f"10.0.0.{number}"
        if gids is None:
            gids = {0: (local, V1)}
            if not lid:
                gids |= {1: local, 2: (routed, V1), 3: routed}
        interface = None if lid else f"eth{number}"
        for index in range(16):
            self.set_gid(name, index, gids.get(index), port, interface)
        if interface:
            write(self.root / "class/net" / interface / "mtu", mtu)
        if bond:
            members = " ".join(f"member{i}" for i in range(bond))
            write(self.root / "class/net" / interface / "bonding/slaves", members)

    def set_rate(self, name, gigabits, port=1):
        write(self.root / f"class/infiniband/{name}/ports/{port}/rate", f"{gigabits} Gb/sec (4X)")

    def set_pkeys(self, name, *keys, port=1):
        for index, key in enumerate(keys):
            write(self.root / f"class/infiniband/{name}/ports/{port}/pkeys/{index}", f"{key:#06x}")

    def set_traffic_class(self, name, number, port=1):
        path = self.root / f"class/infiniband/{name}/tc/{port}/traffic_class"
        write(path, f"Global tclass={number}")

    def set_state(self, name, state, port=1):
        write(self.root / f"class/infiniband/{name}/ports/{port}/state", state)

    def set_gid(self, name, index, entry, port=1, interface="eth0"):
        """An entry of None makes a hole."""
        directory = self.root / f"class/infiniband/{name}/ports/{port}"
        address, kind = entry if isinstance(entry, tuple) else (entry, V2)
        write(directory / f"gids/{index}", gid_text(address or "::"))
        if address:
            write(directory / f"gid_attrs/types/{index}", kind)
        if address and interface:
            write(directory / f"gid_attrs/ndevs/{index}", interface)

    def load_module(self, name):
        write(self.root / "module" / name / "version", "1.0")


def guest_without_peer_memory(root, quoted=False):
    """A KVM guest with eight GPUs and nine NICs, and no peer-memory module. GPU i shares a switch
    with mlx5_(i+1), and mlx5_0 is far from all. `quoted` puts quotes in one device's name."""
    host = Host(root)
    host.nic("mlx5_0", (2,), -1)
    host.gpus = []
    for i in range(8):
        node = i // 4
        host.gpus.append(host.gpu((node, i), node))
        host.nic('mlx5_4"temp"' if quoted and i == 3 else f"mlx5_{i + 1}", (node, i), node)
    return host


def host_with_a_shared_gid(root):
    """Two RoCE NICs that both hold an overlay network's address, at index 9."""
    host = Host(root)
    for i in range(2):
        gids = {0: (f"fe80::{i + 1}", V1), 1: f"fe80::{i + 1}", 9: "10.244.0.0"}
        host.nic(f"mlx5_{i}", (0,), 0, gids=gids | {11: f"192.168.1.{i + 1}"})
    return host


def host_on_two_networks(root):
    """Two RoCE NICs on different networks, with their addresses at indexes 9 and 3."""
    host = Host(root)
    host.nic("mlx5_0", (0,), 0, gids={0: ("fe80::1", V1), 9: "192.168.1.1"})
    host.nic("mlx5_1", (0,), 0, gids={0: ("fe80::2", V1), 3: "172.16.0.1"})
    return host


NICS_OF_GPUS = [f"mlx5_{i}" for i in (0, 1, 2, 4, 5, 6, 7, 11)]


def host_with_a_nic_per_gpu(root):
    """Eight GPUs, each behind a switch with its NIC of NICS_OF_GPUS, and three other NICs."""
    host = Host(root)
    host.gpus = []
    for i, name in enumerate(NICS_OF_GPUS):
        host.gpus.append(host.gpu((i, "switch"), i // 4))
        host.nic(name, (i, "switch"), i // 4)
    host.nic("mlx5_3", (8,), 0)
    host.nic("mlx5_8", (9, "outer", "left"), 1)
    host.nic("mlx5_bond_0", (9, "outer", "right"), 1, bond=2)
    host.load_module("nvidia_peermem")
    return host
