#!/bin/sh
# Builds .venv, or brings an existing one up to date. It never deletes one.
# PYTHON=/path/to/python chooses the interpreter of a new one.
set -eu
cd "$(dirname "$0")/.."

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

is_new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

# 3.12 comes first: the pinned versions are tested on it.
list_pythons() {
    for version in 3.12 3.13 3.14; do
        echo "python$version"
        for python in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python; do
            echo "$python"
        done
        uv python find --system --no-project "$version" 2>/dev/null || true
    done
    echo python3
    echo python
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        is_new_enough "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.12 or newer."
        echo "$PYTHON"
        return
    fi
    list_pythons | while read -r python; do
        if is_new_enough "$python" </dev/null; then
            echo "$python"
            break
        fi
    done
}

# pyenv may leave a `uv` on PATH that does not run.
has_uv() {
    uv --version >/dev/null 2>&1
}

if [ ! -e .venv/pyvenv.cfg ]; then
    python=$(find_python)
    [ -n "$python" ] || fail \
        "Tileweave needs Python 3.12 or newer, and none was found on PATH, under pyenv or under uv." \
        "Install one (\`uv python install 3.12\` or \`pyenv install 3.12\`) and try again," \
        "or name yours: make train PYTHON=/path/to/python3.12"
    python=$("$python" -c 'import sys; print(sys.executable)')
    echo "Building .venv with $python. The first install downloads about 3 GB."
    # An environment with pip also serves those who want to add a package by hand.
    "$python" -m venv .venv || has_uv || fail \
        "$python could not make a virtual environment." \
        "On Debian or Ubuntu, install python3-venv (or uv), remove .venv and try again."
fi
is_new_enough .venv/bin/python || fail \
    ".venv is broken, or its Python is older than 3.12. Move it away and try again."

set -- --constraint constraints.txt --editable ".[megatron,deepspeed,transformers,slurm,dev]"
pip() {
    .venv/bin/python -m pip "$@"
}
install_with_uv() {
    if has_uv; then
        uv pip install --python .venv/bin/python "$@"
    else
        pip install --quiet uv && .venv/bin/uv pip install --python .venv/bin/python "$@"
    fi
}
# uv is several times faster, but does not read pip's configuration, where a mirror may be set.
install_with_uv "$@" || { echo "Trying again with pip." && pip install "$@"; } || fail \
    "The install failed; the installer's message is above. Check the network and that 10 GB of" \
    "disk are free, then try again: it carries on where it stopped."

# Importing caches bytecode for the third of the installed files that is used, and tries them out.
echo "Importing the frameworks once."
log=$(PYTHONDONTWRITEBYTECODE='' .venv/bin/python -c "
import deepspeed, hydra, matplotlib.figure, megatron.core, torch.distributed.run
import torch.utils.tensorboard, transformers.modeling_utils" 2>&1) ||
    fail "$log" "The installed packages do not import. Move .venv away and try again."

# Without a compiler this says why, and CPU tensors then use the torch backend.
.venv/bin/python -m tileweave_kernels.native.build || true
