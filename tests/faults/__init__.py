"""Black-box fault suite for any module with Mooncake's ``TransferEngine`` API.

    PYTHONPATH=tests python -m faults [--module M] [--only a,b] [--list] [--logs DIR]

Each scenario is re-executed in a new loopback-only network namespace. There a
controller, which never loads the engine, drives engine processes over pipes, so
a crash or a hang becomes evidence. Scenarios state the outcome an operator
needs, whatever any one implementation does.

An "error" is a non-zero return code or an ordinary exception (see REFUSALS).
PYXFER_TRANSPORTS defaults to "tcp". With any other value, scenarios that need
a wire print SKIP and are not counted, and a transfer to a frozen peer may
succeed as long as its bytes arrive. Other variables are passed on unchanged.

Time limits are wall-clock, so run it on a machine that is otherwise quiet.
Needs Linux, unshare, ip, ss, nft, etcd, 2 GiB of free memory, and either root
or unprivileged user namespaces. Python: the standard library only.
"""
