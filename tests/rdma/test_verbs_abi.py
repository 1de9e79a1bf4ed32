"""Our declarations of libibverbs agree with its own header."""

import re
import subprocess
from pathlib import Path

import cffi

VERBS = Path(__file__).parents[2] / "csrc/transport/verbs"


def compile_against_the_real_header(lines):
    source = "\n".join(["#include <infiniband/verbs.h>", *lines])
    command = ["cc", "-fsyntax-only", "-Werror", "-xc", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def member_facts(ffi, name, kind, path="", start=0):
    for member, field in kind.fields:
        if member.startswith("unused_"):
            continue
        yield f"offsetof({name}, {path}{member}) == {start + field.offset}"
        if field.type.kind in ("struct", "union") and "$" in field.type.cname:
            yield from member_facts(ffi, name, field.type, f"{path}{member}.", start + field.offset)
        yield f"sizeof((({name} *)0)->{path}{member}) == {ffi.sizeof(field.type)}"


def test_every_size_offset_and_constant():
    header = re.sub(r"(?m)^#.*", "", (VERBS / "ibverbs.h").read_text())
    ffi = cffi.FFI()
    ffi.cdef(header)
    constants = ffi.dlopen(None)
    facts = [f"{name} == {getattr(constants, name)}" for name in re.findall(r"IBV_\w+", header)]
    for name in re.findall(r"(?m)^((?:struct|union) \w+) \{", header):
        kind = ffi.typeof(name)
        facts += member_facts(ffi, name, kind)
        if name == "struct ibv_port_attr":
            facts.append(f"sizeof({name}) <= {ffi.sizeof(kind)}")
        elif kind.fields[-1][0] != "unused_tail":
            facts.append(f"sizeof({name}) == {ffi.sizeof(kind)}")
            facts.append(f"_Alignof({name}) == {ffi.alignof(kind)}")
    assert len(facts) > 200
    compile_against_the_real_header(f'_Static_assert({fact}, "{fact}");' for fact in facts)


def test_every_call():
    compile_against_the_real_header(
        [
            "#define ibv_port_attr _compat_ibv_port_attr /* as the exported call names it */",
            "#define ibv_is_fork_initialized ((int (*)(void))ibv_is_fork_initialized)",
            "#define CALL(needed, name, result, ...) result (*name)(__VA_ARGS__) = ibv_##name;",
            f'#include "{VERBS / "library.def"}"',
        ]
    )
