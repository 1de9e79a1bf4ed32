"""Turn the headers into cffi's ABI-mode module, so that importing pyxfer parses no C."""

import re
import sys
from pathlib import Path

import cffi

*headers, module = sys.argv[1:]
text = "".join(Path(header).read_text(encoding="utf-8") for header in headers)
text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
text = re.sub(r"^#(?!define \w+ +\d).*", "", text, flags=re.MULTILINE)  # keep numeric constants

builder = cffi.FFI()
builder.cdef(text)
builder.set_source("pyxfer._abi", None)
builder.emit_python_code(module)
