# Sourced by the launch scripts. Defines `prepare`, which makes .venv hold what a command needs.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_uv() {
    uv=$(command -v uv || echo "$root/.uv/bin/uv")
    [ -x "$uv" ] && return
    local python
    python=$(command -v python3 || command -v python) || {
        echo "error: this needs uv, or Python with pip to fetch it. Install either." >&2
        exit 1
    }
    echo "Fetching uv into $root/.uv" >&2
    # From outside the checkout: there, pyenv would insist on the Python that .python-version names.
    (cd / && "$python" -m pip install --quiet --disable-pip-version-check --upgrade --target "$root/.uv" uv >&2)
}

# Arguments go to `uv sync`. It only ever adds packages, and is skipped while pyproject.toml is unchanged.
prepare() {
    local stamp
    stamp=$venv/.prepared-$( (echo "$root $*" && cat "$root/pyproject.toml") | cksum | tr ' ' -)
    [ -e "$stamp" ] && [ -x "$venv/bin/python" ] && return
    find_uv
    echo "Preparing $venv" >&2
    (cd "$root" && env -u VIRTUAL_ENV UV_PROJECT_ENVIRONMENT="$venv" "$uv" sync --inexact "$@" >&2)
    touch "$stamp"
}
