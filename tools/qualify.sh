#!/bin/sh
# `tileweave qualify` from a checkout, with no network: in .venv if there is one, and otherwise in
# the machine's own python3 (or PYTHON), together with whatever `make wheels` has put in .wheels.
set -eu
cd "$(dirname "$0")/.."
. tools/checkout_env.sh
unset PYTHONDONTWRITEBYTECODE

python=.venv/bin/python
if [ ! -x "$python" ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
        echo "$python has no torch. Run \`make setup\`, or name another: PYTHON=/path/to/python" >&2
        exit 2
    fi
    if [ -d .wheels ]; then
        site="$PWD/build/site-$(ls .wheels | cksum | cut -d ' ' -f 1)"
        [ -d "$site" ] || "$python" -m pip install --quiet --no-index --no-deps --no-compile \
            --disable-pip-version-check --target "$site" .wheels/*.whl
        export PYTHONPATH="$PYTHONPATH:$site"
    fi
    if ! "$python" -c 'import matplotlib, platformdirs, tabulate'; then
        echo "$python lacks what that names. Run \`make wheels\` where there is a network," \
            "and bring .wheels along." >&2
        exit 2
    fi
fi
exec "$python" -m tileweave_recipes qualify "$@"
