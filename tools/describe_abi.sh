#!/usr/bin/env bash
# Prints the public ABI of a library that has debug information.
exec abidw --headers-dir "$(dirname "$0")/../include" --drop-private-types \
    --exported-interfaces-only --no-architecture --no-corpus-path --no-comp-dir-path \
    --no-show-locs --no-elf-needed --short-locs "$1"
