"""Build dist/gpu-kit/ from the working tree. What is downloaded is kept in build/gpu-kit/."""

import fnmatch
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
KIT = ROOT / "dist/gpu-kit"
LIMIT_MIB = 60

SOURCES = "benchmarks csrc examples include tests tools pyproject.toml LICENSE"
PACKAGES = "cffi numpy rich cloudpickle pytest pytest-timeout pytest-xdist nvidia-cuda-runtime"
PEERS = "mooncake-transfer-engine-cuda13==0.3.14 nixl-cu13==1.5.2"
TARGET = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux2014_x86_64"] + [
    f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 29)
]

# The peers' compiled files that Python or UCX opens by name. Of the others, the kit keeps only what
# these link to.
OPENED = [
    "mooncake/engine.so",
    "nixl_cu13/*.so",
    "*/libplugin_UCX.so",
    "nixl_cu13.libs/ucx/libuc[mt]_c*.so*",
    "nixl_cu13.libs/ucx/libuct_ib.so*",
    "nixl_cu13.libs/ucx/libuct_ib_mlx5.so*",
]
PLAIN = ["mooncake/__init__.py", "nixl_cu13/*.py", "*.dist-info/*"]
# Every machine that runs torch on a GPU has its own of these, and must use its own.
NATIVE = re.compile(r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|cuda|cudart|nvidia-ml)\.so")

RUN = """#!/bin/sh
kit=$(dirname "$0")
exec "${PYTHON:-python3}" -B "$kit/tree/tools/gpu_kit/run.py" --kit "$kit" "$@"
"""


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def linked(file: Path, site: Path) -> dict[str, Path]:
    """The libraries that a file needs, by the names that it asks for, in the wheels or here."""
    env = os.environ | {"LD_LIBRARY_PATH": str(site / ".nixl_cu13.mesonpy.libs")}
    listing = subprocess.check_output(["ldd", file], env=env, text=True)
    found = {n: p for n, p in re.findall(r"(\S+) => (\S+)", listing) if not NATIVE.match(n)}
    if missing := [name for name, path in found.items() if not path.startswith("/")]:
        sys.exit(f"{file.name} needs {', '.join(missing)}, which this machine lacks")
    return {name: Path(path).resolve() for name, path in found.items()}


def pack_peers(wheels: Path, archive: Path) -> None:
    """The peers go in site/, and the system libraries that they need in libraries/."""
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch).resolve()
        for wheel in wheels.glob("*.whl"):
            shutil.unpack_archive(wheel, site, "zip")

        def matching(patterns: list[str]) -> list[Path]:
            files = [str(path.relative_to(site)) for path in site.rglob("*") if path.is_file()]
            return [site / name for one in patterns for name in fnmatch.filter(files, one)]

        opened = matching(OPENED)
        kept, members = {*opened, *matching(PLAIN)}, {}
        for file in opened:
            for name, path in linked(file, site).items():
                if path.is_relative_to(site):
                    kept.add(path)
                else:
                    members[f"libraries/{name}"] = path
        members |= {f"site/{path.relative_to(site)}": path for path in kept}
        with tarfile.open(archive, "w:xz") as tar:
            for name in sorted(members):
                tar.add(members[name], name)


def downloads() -> Path:
    """The kit's parts that are not ours. They are made again when the lists above change."""
    cache, recipe = ROOT / "build/gpu-kit", repr([PACKAGES, PEERS, TARGET, OPENED, PLAIN, NATIVE])
    done = cache / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not done.exists():
        draft = cache / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        pip("download", *TARGET, "--dest", draft / "wheels", *PACKAGES.split())
        pip("download", *TARGET, "--no-deps", "--dest", cache / "peers", *PEERS.split())
        pack_peers(cache / "peers", draft / "peers.tar.xz")
        shutil.rmtree(cache / "peers")
        draft.rename(done)
    return done


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    shutil.copytree(downloads(), KIT)
    build = f"--config-settings=build-dir={ROOT / 'build/wheel'}"
    pip("wheel", "--no-deps", "--no-build-isolation", build, "--wheel-dir", KIT, ROOT)
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCES.split())
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (KIT / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, KIT / "tree" / name)
    (KIT / "commit").write_text(git("describe", "--always", "--dirty"))
    (KIT / "run").write_text(RUN)
    (KIT / "run").chmod(0o755)
    mib = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file()) / 2**20
    print(f"{KIT.relative_to(ROOT)}: {mib:.1f} MiB")
    if mib >= LIMIT_MIB:
        sys.exit(f"that is over the limit of {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
