#!/usr/bin/env bash
# Runs the given tests on Windows Python under Wine. Needs `wine` and `micromamba`.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$(realpath "${VENV:-.venv}")
python=$venv/windows/python  # any nearer, and it would read our pyvenv.cfg
packages=$python/Lib/site-packages

if [ ! -e "$python/.installed" ]; then
    micromamba create --quiet --yes --prefix "$python" --platform win-64 -c conda-forge python=3.11
    rm -rf "$python/lib"  # Wine would take it for Lib
    "$venv/bin/python" -m pip install --quiet --target "$packages" --platform win_amd64 \
        --python-version 3.11 --only-binary :all: \
        apsw click colorama msgpack msgspec prometheus-client psutil pytest pytest-timeout \
        pytest-xdist pyzmq rich
    touch "$python/.installed"
fi
printf 'Z:%s\n' "$PWD/client" "$PWD/broker" "$PWD/bench" > "$packages/onewriter.pth"

export WINEPREFIX=$venv/wine WINEDEBUG=-all WINEPATH="Z:$python;Z:$python/Library/bin"
# Python under Wine can't start with a file or a closed descriptor for its standard streams.
{
    status=0
    echo | wine "$python/python.exe" -m pytest -q -p no:cacheprovider "$@" || status=$?
    wineserver --kill || true  # this prefix's own, with any broker that a failed test has left
    exit $status
} 2>&1 | cat
