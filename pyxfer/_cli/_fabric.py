"""The doctor's findings on RDMA ports, their place in the host, and the paths between two."""

import ipaddress
import re
from collections import defaultdict

from pyxfer._cli._findings import Entry, Finding, Findings, gpus, names_of, used_nics

_FULL_MTU = 4096
_MOST_NAMED = 8
_FULL_MEMBER = 0x8000  # of a partition key
_PAIR_TEST = "`pyxfer doctor --listen` on one host and `pyxfer doctor --peer HOST` on another"
_UNPIN = "Unset PYXFER_GIDS, MC_GID_INDEX and NCCL_IB_GID_INDEX"
_PATH_REMEDIES = {
    "ethernet": "On RoCE, check that they can ping each other's GID addresses, that the switches "
    "pass their MTU (or lower PYXFER_RDMA_MTU), and that no firewall drops UDP port 4791.",
    "infiniband": "On InfiniBand, check with `ibstat` that one subnet manager serves both, and "
    "that they share a partition key of which at least one is a full member.",
}


def first_gid(nic: Entry) -> Entry | None:
    """The GID that is probed first."""
    return next((gid for gid in nic["gids"] if gid["allowed"]), None)


def own_nics(rdma: Entry) -> list[Entry]:
    """With one that opens, those that are not listed belong to the host or to other pods."""
    has_own = bool(used_nics(rdma))
    return [nic for nic in rdma["nics"] if not (has_own and nic["unlisted"])]


def _some_names(entries: list[Entry]) -> str:
    more = len(entries) - _MOST_NAMED
    return names_of(entries[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _rate(nic: Entry) -> str:
    return f"{nic['name']} ({nic['rate'].partition(' (')[0]})"


def of_topology(rdma: Entry) -> Findings:
    """All that a saved sysfs tree can show."""
    if rdma["error"]:
        yield Finding("settings", "broken", rdma["error"], "Correct that setting, or unset it.")
    elif not rdma["nics"]:
        yield Finding(
            "devices",
            "note",
            "There is no RDMA device, so transfers to other hosts use TCP.",
            "If the host has RDMA NICs, load their driver; a container also needs /dev/infiniband.",
        )
    else:
        for check in _devices, _rates, _mtus, _gid_kinds, _foreign_gids, _shared_gids:
            yield from check(rdma)
        for check in _networks, _partitions, _traffic_classes, _lanes, _affinity:
            yield from check(rdma)


def _devices(rdma: Entry) -> Findings:
    ailing = False
    own = own_nics(rdma)
    if others := [nic for nic in rdma["nics"] if nic not in own]:
        yield Finding(
            "devices",
            "note",
            f"libibverbs does not list {_some_names(others)}. A container sees every device in "
            "sysfs, and can open only those that it was given.",
            "If they are meant for it, install their provider, and pass them in /dev/infiniband.",
        )
    for nic in own:
        if nic["used"] and nic["state"] == "active":
            continue
        reason = nic["reason"] or f"its port is {nic['state']}: check the cable and the switch"
        cause, _, remedy = reason.partition(": ")
        ailing |= bool(remedy)
        yield Finding(
            "devices",
            "warning" if remedy else "note",
            f"{nic['name']} is not used: {cause}.",
            f"{remedy[0].upper()}{remedy[1:]}." if remedy else None,
        )
    if used := used_nics(rdma):
        yield Finding("devices", "ok", f"{len(used)} of {len(rdma['nics'])} RDMA ports are usable.")
    elif ailing:
        yield Finding(
            "devices",
            "broken",
            "No RDMA port is usable, so transfers to other hosts use TCP.",
            "Mend one of the ports above.",
        )


def _rates(rdma: Entry) -> Findings:
    if slow := [nic for nic in used_nics(rdma) if nic["slow"]]:
        yield Finding(
            "rates",
            "note",
            f"Other NICs are at least twice as fast as {', '.join(map(_rate, slow))}, and have "
            "enough for every GPU. So a slow NIC never counts as the nearer one, and one with a "
            "quarter of their rate or less counts as the farthest.",
            "To decide otherwise, set PYXFER_NIC_MATRIX or PYXFER_DEVICES.",
        )


def _foreign_gids(rdma: Entry) -> Findings:
    for nic in used_nics(rdma):
        foreign = [gid for gid in nic["gids"] if gid["foreign"]]
        if not foreign or not (first := first_gid(nic)):
            continue
        if first["foreign"]:
            yield Finding(
                "namespaces",
                "warning",
                f"{nic['name']} is set to GID {first['index']} ({first['address']}), which belongs "
                "to another network namespace, such as another pod's.",
                f"{_UNPIN}, so that GID {nic['gids'][0]['index']} is used.",
            )
        else:
            yield Finding(
                "namespaces",
                "note",
                f"{nic['name']} takes GID {first['index']} ({first['address']}), and skips "
                f"{len(foreign)} whose addresses are not in this network namespace.",
            )


def _partitions(rdma: Entry) -> Findings:
    for nic in used_nics(rdma):
        if not nic["pkeys"]:
            continue
        index, key = nic["pkeys"][0]["index"], nic["pkeys"][0]["key"]
        if not key & _FULL_MEMBER:
            yield Finding(
                "partitions",
                "warning",
                f"{nic['name']} uses the partition key {key:#06x} (index {index}), which is a "
                "limited membership: it reaches full members alone.",
                "Have the subnet manager make the port a full member of a partition, and unset "
                "PYXFER_RDMA_PKEY_INDEX and MC_PKEY_INDEX.",
            )
        elif index or len(nic["pkeys"]) > 1:
            yield Finding(
                "partitions",
                "note",
                f"{nic['name']} first tries the partition key {key:#06x} (index {index}), of which "
                f"it is a full member. It may use {len(nic['pkeys'])} in all.",
            )


def _traffic_classes(rdma: Entry) -> Findings:
    """Without one, InfiniBand has nothing to explain."""
    classes = defaultdict(list)
    for nic in used_nics(rdma):
        if nic["traffic_class"] or nic["link"] == "ethernet":
            classes[nic["traffic_class"]].append(nic)
    if classes:
        listed = "; ".join(f"{number} on {_some_names(nics)}" for number, nics in classes.items())
        yield Finding(
            "traffic-class",
            "ok",
            f"The traffic class is {listed}: that of the settings, or else the port's own.",
        )


def of_nccl_traffic_class(rdma: Entry, value: str) -> Findings:
    """`value` is that of NCCL_IB_TC, which often names the only class that is lossless."""
    if not re.fullmatch(r"[1-9][0-9]{0,2}", value := value.strip()):
        return
    if nics := [n for n in used_nics(rdma) if n["link"] == "ethernet" and not n["traffic_class"]]:
        yield Finding(
            "traffic-class",
            "warning",
            f"NCCL_IB_TC is {value}, but pyxfer, like Mooncake, does not read it, and sends in "
            f"class 0 on {_some_names(nics)}. The switches may drop such packets under load.",
            f"If {value} is the lossless class, set PYXFER_RDMA_TRAFFIC_CLASS={value}.",
        )


def _lanes(rdma: Entry) -> Findings:
    if several := [nic for nic in used_nics(rdma) if nic["lanes"] > 1]:
        listed = ", ".join(f"{nic['lanes']} on {nic['name']}" for nic in several)
        yield Finding(
            "lanes",
            "ok",
            f"Queue pairs to each peer that a NIC serves: {listed}. That is the setting "
            "`rdma_lanes`, or else two for each member of a bond, as one stays on one member.",
        )


def _mtus(rdma: Entry) -> Findings:
    small = [nic for nic in used_nics(rdma) if nic["mtu"] and nic["mtu"] < _FULL_MTU]
    if small:
        listed = ", ".join(f"{nic['name']} ({nic['mtu']})" for nic in small)
        yield Finding(
            "mtu",
            "warning",
            f"The RDMA MTU is under {_FULL_MTU} on {listed}. A pair of NICs uses the smaller of "
            "its two, so this works, but with more packets.",
            "On RoCE, set the interface's MTU to 4200 or more, here and on the switches. On "
            "InfiniBand, raise it in the subnet manager.",
        )


def _gid_kinds(rdma: Entry) -> Findings:
    for nic in used_nics(rdma):
        if (gid := first_gid(nic)) and gid["kind"] in ("RoCE v1", "RoCE v2 link-local"):
            pinned = gid is not nic["gids"][0]
            yield Finding(
                "gids",
                "warning",
                f"{nic['name']} uses GID {gid['index']} ({gid['kind']}), which crosses no router.",
                f"{_UNPIN}, so that GID {nic['gids'][0]['index']} is used."
                if pinned
                else f"Give {gid['interface'] or 'its interface'} an IP address.",
            )


def _shared_gids(rdma: Entry) -> Findings:
    holders: dict[str, dict[str, tuple[Entry, Entry]]] = defaultdict(dict)
    for nic in rdma["nics"]:
        for gid in nic["gids"]:
            if gid["shared_with"]:
                holders[gid["address"]].setdefault(nic["name"], (nic, gid))
    for address, held in holders.items():
        if all(nic["unlisted"] for nic, _ in held.values()):
            continue
        places = " and ".join(f"{name} (index {gid['index']})" for name, (_, gid) in held.items())
        firsts = {name: first_gid(nic) for name, (nic, _) in held.items() if nic["used"]}
        stuck = [name for name, gid in firsts.items() if gid and gid["address"] == address]
        instead = " and ".join(f"index {g['index']} on {name}" for name, g in firsts.items() if g)
        yield Finding(
            "duplicate-gids",
            "warning" if stuck else "note",
            f"The GID {address} is on {places}, so packets for one can reach the other. It is "
            "often an overlay network's address. "
            + (
                f"{' and '.join(stuck)} would use it, and only pairs that pass a probe carry data."
                if stuck
                else f"pyxfer avoids it, and takes {instead or 'none of these NICs'}."
            ),
            "Give each NIC an address of its own. Do not set one GID index for all NICs; if you "
            "must choose, name each, as in PYXFER_GIDS=DEVICE=INDEX,DEVICE=INDEX.",
        )


def _networks(rdma: Entry) -> Findings:
    """A GID has no netmask, so this takes the usual ones."""
    networks = defaultdict(list)
    for nic in used_nics(rdma):
        if (gid := first_gid(nic)) and gid["kind"] in ("RoCE v2 IPv4", "RoCE v2 IPv6"):
            address = gid["address"].removeprefix("::ffff:")
            network = ipaddress.ip_network((address, 64 if ":" in address else 24), strict=False)
            networks[network].append(f"{nic['name']} ({address}, index {gid['index']})")
    if len(networks) > 1:
        yield Finding(
            "networks",
            "note",
            f"These NICs seem to be on different networks, which may not reach each other: "
            f"{'; '.join(', '.join(nics) for nics in networks.values())}. pyxfer probes each "
            "pair, and uses only those that work.",
            f"To see which do, run {_PAIR_TEST}. For all to work, route between the networks.",
        )


def _affinity(rdma: Entry) -> Findings:
    if not gpus(rdma) or not used_nics(rdma):
        return
    far = [
        gpu for gpu in gpus(rdma) if all(gpu["distances"][nic] == "SYS" for nic in gpu["preferred"])
    ]
    if far:
        yield Finding(
            "affinity",
            "warning",
            f"No usable NIC is on the NUMA node of {names_of(far)}, so their traffic is slower.",
            "Bring up a nearer NIC, or allow it in PYXFER_DEVICES and PYXFER_NIC_MATRIX. In a "
            "virtual machine, pass the PCIe and NUMA topology through.",
        )
    else:
        chosen = ", ".join(f"{gpu['name']} {'+'.join(gpu['preferred'])}" for gpu in gpus(rdma))
        yield Finding("affinity", "ok", f"Each GPU uses its nearest NICs: {chosen}.")


def _pair_mtus(working: list[Entry], nics: list[Entry]) -> Findings:
    allowed = {nic["name"]: nic["mtu"] or 0 for nic in nics}
    small = [
        f"{pair['local']} to {pair['remote']} ({found[1]})"
        for pair in working
        if (found := re.search(r"MTU (\d+)", pair["detail"] or ""))
        and int(found[1]) < allowed.get(pair["local"], 0)
    ]
    if small:
        yield Finding(
            "mtu",
            "warning",
            f"These pairs use a smaller MTU than the port at the --peer end has: "
            f"{', '.join(small[:_MOST_NAMED])}. The other port or a setting allows no more, or "
            "larger probes were lost.",
            "Compare the MTUs of both ports and of the switches, and PYXFER_RDMA_MTU at both ends.",
        )


def of_pairs(pairs: list[Entry], nics: list[Entry]) -> Findings:
    """`pairs` are the rails to the listener, and `nics` this host's."""
    rdma = [pair for pair in pairs if pair["transport"] == "rdma"]
    working = [pair for pair in rdma if pair["state"] == "up"]
    layers = {nic["link"] for nic in nics if nic["used"]}
    check_path = " ".join(_PATH_REMEDIES[layer] for layer in sorted(layers))
    if layers and pairs and not rdma:
        yield Finding(
            "pairs",
            "warning",
            "This host has RDMA, but the listener offers none.",
            "Run `pyxfer doctor` on the listener's host.",
        )
    elif rdma and not working:
        yield Finding("pairs", "broken", "No pair of RDMA NICs works.", check_path)
    elif rdma:
        message = f"{len(working)} of {len(rdma)} pairs of RDMA NICs work."
        if len(working) < len(rdma):
            message += " The others are not used: their NICs do not reach each other."
        yield Finding("pairs", "ok", message)
        yield from _pair_mtus(working, nics)
        for end, whose in ("local", "--peer"), ("remote", "--listen"):
            if cut := sorted({pair[end] for pair in rdma} - {pair[end] for pair in working}):
                message = f"At the {whose} end, {', '.join(cut)} reached no NIC of the other host."
                yield Finding("pairs", "warning", message, check_path)
    for pair in pairs:
        if pair["transport"] == "tcp" and pair["state"] == "failed":
            yield Finding(
                "pairs",
                "warning",
                f"TCP from {pair['local']} to {pair['remote']} fails: {pair['reason']}.",
                "Check the route and the firewall, or take it out of PYXFER_INTERFACES.",
            )
