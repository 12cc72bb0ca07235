#!/usr/bin/env bash
# Sourced by setup.sh and test.sh, which run in the repository root: finds or installs uv and a Python interpreter.

TOOLS_DIRECTORY=.venv-tools

fail() { echo "error: $*" >&2; exit 2; }

has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

# Prints the path of uv, after installing it with the default Python if there is none.
find_uv() {
    command -v uv && return
    local environment=$PWD/$TOOLS_DIRECTORY/uv
    if [[ ! -x $environment/bin/uv ]]; then
        { python3 -m venv --clear "$environment" && "$environment/bin/python" -m pip install --quiet uv; } >&2 ||
            python3 -m pip install --quiet --target "$environment" uv >&2 ||  # Debian's python3 has no ensurepip
            fail "could not install uv. Install it (https://docs.astral.sh/uv/), or python3-venv on Debian."
    fi
    echo "$environment/bin/uv"
}

# is_usable_python INTERPRETER VERSION. pycosat and Triton compile against Python.h, which distributions package apart.
is_usable_python() {
    "$1" -c '
import pathlib, sys, sysconfig
has_headers = pathlib.Path(sysconfig.get_path("include"), "Python.h").exists()
sys.exit(not (has_headers and sysconfig.get_python_version() == sys.argv[1]))' "$2" 2>/dev/null
}

# find_python VERSION: prints an installed interpreter, else uv's download, else conda-forge's. Needs UV.
find_python() {
    local interpreter prefix=$PWD/$TOOLS_DIRECTORY/python$1 conda
    for interpreter in "$("$UV" python find --system --no-project "$1" 2>/dev/null)" "$prefix/bin/python"; do
        is_usable_python "$interpreter" "$1" && echo "$interpreter" && return
    done
    echo "Installing Python $1 ..." >&2
    if "$UV" python install --quiet --no-bin "$1" >&2; then
        "$UV" python find --system --no-project --managed-python "$1"
    elif conda=$(command -v micromamba || command -v conda); then  # for a host that cannot reach uv's downloads
        "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "python=$1" >&2 ||
            fail "neither uv nor $conda could install Python $1. Install it, and set PYTHON=/path/to/python."
        echo "$prefix/bin/python"
    else
        fail "uv could not download Python $1. Install it, and set PYTHON=/path/to/python."
    fi
}
