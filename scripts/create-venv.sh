#!/bin/sh
# create-venv.sh DIRECTORY: create a virtual environment with the Python version in .python-version.
# Run it from the repository's root. PYTHON names the interpreter; without it, one is found or installed.
set -eu
venv_directory=${1:?usage: create-venv.sh DIRECTORY}
version=$(cat .python-version)
conda_prefix=$PWD/.python

log_message() {
    echo "create-venv.sh: $*" >&2
}

# Runs the interpreter, because a pyenv shim exists even for a version that it cannot run.
has_version() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2> /dev/null)" = "$version" ]
}

# Debian packages ensurepip separately, and `python -m venv` fails without it.
print_if_usable() {
    has_version "$1" && "$1" -c 'import ensurepip' 2> /dev/null && echo "$1"
}

find_installed_python() {
    print_if_usable "python$version" || print_if_usable python3 || print_if_usable "$conda_prefix/bin/python"
}

install_python_with_uv() (
    log_message "python$version was not found; trying uv"
    # Inside the repository, .python-version makes pyenv's shims fail when pyenv lacks that version.
    cd /
    uv=uv
    if ! uv --version > /dev/null 2>&1; then
        uv_directory=$(mktemp -d) || exit 1
        trap 'rm -rf "$uv_directory"' EXIT
        python3 -m venv "$uv_directory" >&2 || exit 1
        "$uv_directory/bin/python" -m pip install --quiet uv >&2 || exit 1
        uv=$uv_directory/bin/uv
    fi
    print_if_usable "$("$uv" python find --system "$version" 2> /dev/null)" && exit 0
    "$uv" python install --no-bin "$version" >&2 || exit 1
    print_if_usable "$("$uv" python find --system --managed-python "$version")"
)

install_python_with_micromamba() {
    command -v micromamba > /dev/null || return 1
    log_message "installing Python $version from conda-forge into $conda_prefix"
    micromamba create --yes --quiet --prefix "$conda_prefix" --channel conda-forge "python=$version" >&2 || return 1
    print_if_usable "$conda_prefix/bin/python"
}

if has_version "$venv_directory/bin/python"; then
    # An environment that uv created, or whose creation was interrupted, has no pip.
    "$venv_directory/bin/python" -c 'import pip' 2> /dev/null || "$venv_directory/bin/python" -m ensurepip >&2
    exit 0
fi
if [ -d "$venv_directory" ] && [ -n "$(ls -A "$venv_directory")" ]; then
    log_message "$venv_directory is not a working Python $version environment. Delete it, or set VENV to another directory."
    exit 1
fi

if [ -n "${PYTHON:-}" ]; then
    python=$(print_if_usable "$PYTHON") || {
        log_message "PYTHON=$PYTHON is not a Python $version interpreter with the ensurepip module."
        exit 1
    }
else
    python=$(find_installed_python || install_python_with_uv || install_python_with_micromamba) || {
        log_message "cannot find or install Python $version. Install it, then run: make PYTHON=/path/to/python$version"
        exit 1
    }
fi
"$python" -m venv "$venv_directory"
