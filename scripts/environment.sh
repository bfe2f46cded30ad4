# shellcheck shell=bash
# Sourced by the other scripts. Makes or refreshes .venv, puts it first on PATH and sets $root.
# Set PYTHON to choose the interpreter of a new .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

fail() {
    echo "error: $*" >&2
    exit 1
}

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    local candidate
    if [[ -n ${PYTHON:-} ]]; then
        is_recent_python "$PYTHON" || fail "PYTHON is $PYTHON, which is not Python 3.11 or newer"
        echo "$PYTHON"
        return
    fi
    for candidate in python3 python3.14 python3.13 python3.12 python3.11 python; do
        if is_recent_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    fail "found no Python 3.11 or newer; install one, or set PYTHON to its path"
}

install_into() {
    local target=$1 constraints=$2 wanted
    # The path counts too, because an editable install does not survive a move.
    wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$constraints"; } | cksum)
    if [[ $(cat "$target/.installed" 2>/dev/null) != "$wanted" ]]; then
        echo "Installing Rayconcile and its dependencies; the first time takes a minute or two" >&2
        # Without compiled bytecode, Ray takes twice as long to start.
        "$target/bin/python" -m pip install --quiet --disable-pip-version-check --compile \
            --constraint "$constraints" --editable "${root}[dev]" >&2 ||
            fail "pip could not install the dependencies; its message is above"
        echo "$wanted" >"$target/.installed"
    fi
}

prepare_environment() {
    local python
    if ! is_recent_python "$venv/bin/python" || [[ ! -x $venv/bin/pip ]]; then
        python=$(find_python) || exit 1
        echo "Creating $venv" >&2
        "$python" -m venv --clear "$venv" ||
            fail "$python cannot make a virtual environment; on Debian, install python3-venv"
    fi
    install_into "$venv" "$root/constraints.txt"
    export PATH=$venv/bin:$PATH
}

prepare_environment
