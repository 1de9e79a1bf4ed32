#!/usr/bin/env bash
# Checks a wheel as an ordinary user, with libibverbs and without. Run it as root.
#
#     run.sh WHEEL PYTHON...
#
# The user `nobody` must be able to run each Python.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
wheel=$1
shift

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
cp "$here/check.py" "$here/../rdma/sysfs_trees.py" "$scratch"

# A whiteout in an overlay makes the library vanish, inside one mount namespace.
libraries=$(dirname "$(realpath "$(ldconfig -p | sed -n 's/.*libibverbs.so.1 .*=> //p')")")
mkdir "$scratch/with" "$scratch/without"
mknod "$scratch/without/libibverbs.so.1" c 0 0

for python; do
    "$python" -m venv --clear "$scratch/venv"
    "$scratch/venv/bin/pip" install --quiet "$wheel"
    for verbs in with without; do
        echo "== $("$python" --version), $verbs libibverbs"
        unshare --mount --net sh -ec '
            ip link set lo up
            mount -t overlay overlay -o "lowerdir=$1/$2:$3" "$3"
            cd "$1"
            exec setpriv --reuid=65534 --regid=65534 --clear-groups venv/bin/python check.py "$2"
        ' sh "$scratch" $verbs "$libraries"
    done
done
echo "All passed."
