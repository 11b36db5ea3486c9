"""A short hash of a backend's kernels, which moving or commenting their code does not change."""

import ast
import hashlib
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from tileweave.backends import load_backend

_CPP_COMMENT = re.compile(r"\s*(?://.*|/\*(?s:.*?)\*/)")
_CPP_PLACEMENT = re.compile(r"^(?:#include|#pragma once|namespace .*\{$|\} +// namespace).*", re.M)


def fingerprint(backend: str, arch: str, blocks: Sequence[str]) -> str:
    """`arch` is a GPU's compute capability. Only Triton's kernels are told apart by block."""
    if backend == "triton":
        return "-".join(_triton_digests(arch)[block] for block in blocks)
    return source_digest(Path(inspect.getfile(type(load_backend(backend)))).parent)


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(sorted({*texts})).encode()).hexdigest()[:12]


@cache
def _triton_digests(arch: str) -> dict[str, str]:
    command = [sys.executable, "-m", "tileweave_bench.qualify.triton_ir", arch]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.check_output(command, env=environment))


@cache
def source_digest(folder: Path) -> str:
    """Of the top-level definitions in a folder's Python and C++, in any order and any file."""
    readers = {".py": _python_definitions, ".h": _cpp_definitions, ".cpp": _cpp_definitions}
    paths = [path for path in folder.rglob("*") if path.suffix in readers]
    return digest(text for path in paths for text in readers[path.suffix](path.read_text()))


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _python_definitions(source: str) -> Iterator[str]:
    for node in _WithoutProse().visit(ast.parse(source)).body:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            yield ast.unparse(node)


def _cpp_definitions(source: str) -> Iterator[str]:
    """In formatted code, each one starts in the first column."""
    code = _CPP_COMMENT.sub("", _CPP_PLACEMENT.sub("", source))
    return filter(None, ("".join(part.split()) for part in re.split(r"\n(?=[\w#\[])", code)))
