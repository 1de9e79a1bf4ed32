#!/usr/bin/env bash
# Records the ABI that tests/abi holds later builds to. Run it only after adding to the header.
set -euo pipefail
cd "$(dirname "$0")/.."

meson setup --reconfigure --buildtype=debug build/abi >/dev/null
meson compile -C build/abi >/dev/null
tools/describe_abi.sh build/abi/csrc/libpyxfer.so.1 >tests/abi/libpyxfer.abi
grep -oP 'PYXFER_\w+( =)? \d+' include/pyxfer.h | sed -E 's/( =)? / == /' >tests/abi/constants.txt
