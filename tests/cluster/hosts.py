"""Hosts as network namespaces, each with its own interfaces, routes and /etc/hosts."""

import logging

from harness import ISOLATED, Child


def up(name, address, kind="veth"):
    """Shell commands that make an interface."""
    pair = f" peer name {name[:8]}-far; ip link set {name[:8]}-far up" if kind == "veth" else ""
    nodad = " nodad" if ":" in address else ""
    return (
        f"ip link add {name} type {kind}{pair}; ip address add {address} dev {name}{nodad}; "
        f"ip link set {name} up; "
    )


def with_hosts(folder, *lines):
    """A command prefix. It works only within a namespace, where an ordinary user may mount."""
    path = folder / f"hosts-{len(list(folder.glob('hosts-*')))}"
    path.write_text("".join(f"{line}\n" for line in ["127.0.0.1 localhost", *lines]))
    return ["unshare", "-m", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', path]


def logging_child(prefix, env=None):
    """A child that keeps the lines of pyxfer's log in `here.log`."""

    def listen(here):
        here.log, handler = [], logging.Handler()
        handler.emit = lambda record: here.log.append(record.getMessage())
        logging.getLogger("pyxfer").addHandler(handler)

    child = Child(env, prefix)
    child.call(listen)
    return child


def lone_host(script, prefix=()):
    setup = ["sh", "-ec", f'PATH="$PATH:/usr/sbin"; {script} exec "$@"', "-"]
    return logging_child([*ISOLATED, *setup, *prefix])
