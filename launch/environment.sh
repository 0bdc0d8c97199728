# Sourced by the launch scripts. Defines `prepare`, which makes .venv hold what a command needs.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# From outside the checkout: there, pyenv would insist on the Python that .python-version names.
run_pip() { (cd / && "$(command -v python3 || command -v python)" -m pip --disable-pip-version-check "$@"); }

find_uv() {
    uv=$(command -v uv || echo "$root/.uv/bin/uv")
    [ -x "$uv" ] && return
    echo "Fetching uv into $root/.uv" >&2
    run_pip install --quiet --upgrade --target "$root/.uv" uv >&2 || {
        echo "error: could not fetch uv with pip. Install uv, or Python with pip." >&2
        exit 1
    }
}

# uv reads none of pip's settings, and a machine may reach only its own mirror.
adopt_pip_settings() {
    local index=${PIP_INDEX_URL:-$(run_pip config get global.index-url 2>/dev/null || true)}
    local certificates=${PIP_CERT:-$(run_pip config get global.cert 2>/dev/null || true)}
    [ -z "$index" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-$index}}
    [ -z "$certificates" ] || export SSL_CERT_FILE=${SSL_CERT_FILE:-$certificates}
}

# Arguments go to `uv sync`. It only ever adds packages, and is skipped while pyproject.toml is unchanged.
prepare() {
    local stamp
    stamp=$venv/.prepared-$( (echo "$root $*" && cat "$root/pyproject.toml") | cksum | tr ' ' -)
    [ -e "$stamp" ] && [ -x "$venv/bin/python" ] && return
    find_uv
    echo "Preparing $venv" >&2
    (
        adopt_pip_settings
        cd "$root"
        unset VIRTUAL_ENV
        export UV_PROJECT_ENVIRONMENT=$venv
        # Where 3.12 is neither present nor to be had, any Python that the extras support will do.
        "$uv" python find >/dev/null 2>&1 || "$uv" python install --no-bin || export UV_PYTHON=">=3.11"
        "$uv" sync --inexact "$@"
        "$venv/bin/python" -m compileall -q vla_runtime policies envs || true  # uv compiles all but our own source
    ) >&2
    touch "$stamp"
}

# This stands for a robot's own computer in the tests. It has Python 3.10, the base install with each dependency at its
# lower bound, and openpi's client, which caps numpy below 2.
prepare_openpi_client() {
    local own=$root/.venv-openpi stamp
    set -- --resolution lowest-direct --editable "$root" "openpi-client==0.1.2"
    stamp=$own/.prepared-$( (echo "$*" && cat "$root/pyproject.toml") | cksum | tr ' ' -)
    [ -e "$stamp" ] && [ -x "$own/bin/python" ] && return
    find_uv
    echo "Preparing $own" >&2
    (
        adopt_pip_settings
        rm -rf "$own"
        # uv downloads a Python that it does not find, and pyenv shows only the one that is selected.
        PYENV_VERSION=3.10 "$uv" venv --no-project --python 3.10 "$own"
        "$uv" pip install --compile-bytecode --python "$own/bin/python" "$@"
    ) >&2
    touch "$stamp"
}

# Meta-World pins an older MuJoCo. This folder holds only what .venv lacks or has otherwise, and one test puts it first.
prepare_metaworld() {
    local own=$root/.venv-metaworld stamp
    set -- "metaworld==3.1.1" "mujoco==3.3.0" imageio
    stamp=$own/.prepared-$(echo "$* $("$venv/bin/python" --version)" | cksum | tr ' ' -)
    [ -e "$stamp" ] && return
    find_uv
    echo "Preparing $own" >&2
    (
        adopt_pip_settings
        rm -rf "$own"
        "$uv" pip install --no-deps --python "$venv/bin/python" --target "$own" "$@"
    ) >&2
    touch "$stamp"
}
