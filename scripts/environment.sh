# Sourced by the other scripts. `prepare` sets $python to an interpreter that has what the package needs.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

fail() {
    echo "error: $*" >&2
    exit 1
}

# Runs it, because a pyenv shim exists even where its version is not selected.
is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

# Prints a line for each NVIDIA card, with the field $1.
query_cards() {
    nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null
}

# Prints the extra that matches the NVIDIA driver and cards, or nothing without them.
cuda_extra() {
    local driver
    [[ ${JAX_PLATFORMS:-} != cpu ]] || return 0
    driver=$(query_cards driver_version) || return 0
    [[ $driver =~ ^([0-9]+)\. ]] || return 0
    # CUDA 13 needs driver 580, and dropped the cards before sm_75.
    if ((BASH_REMATCH[1] < 580)) || grep -qE '^([0-6]\.|7\.[0-4])' <<<"$(query_cards compute_cap)"; then
        echo cuda12
    else
        echo cuda13
    fi
}

find_python() {
    local candidate
    for candidate in python3 python3.{12..16} python \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 /usr/bin/python3 /usr/local/bin/python3; do
        if is_recent_python "$candidate" && "$candidate" -c 'import ensurepip' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
}

# Puts uv on the PATH, from $root/.tools if the machine has none.
fetch_uv() {
    export PATH="$PATH:$root/.tools/bin"
    command -v uv >/dev/null || python3 -m pip install --quiet --target "$root/.tools" uv || true
}

# Makes the virtual environment $1. Without a recent Python on the machine, uv finds or downloads one.
create_environment() {
    local base
    base=$(find_python)
    if [[ -n $base ]]; then
        "$base" -m venv --clear "$1"
        return
    fi
    fetch_uv
    uv venv --quiet --seed --python '>=3.12' "$1" ||
        fail "found no Python 3.12 or later, and uv could not get one. Install one and run this again."
}

# prepare FOLDER EXTRAS [REQUIREMENT...]: installs into $root/FOLDER, once for each pyproject.toml.
prepare() {
    local folder=$root/$1 extras=$2 stamp
    shift 2
    python=$folder/bin/python
    stamp="$(cksum <"$root/pyproject.toml") $root $extras $*"
    if is_recent_python "$python" && [[ $(cat "$folder/installed" 2>/dev/null) == "$stamp" ]]; then
        return
    fi
    echo "Installing into $folder ..." >&2
    is_recent_python "$python" && "$python" -m pip --version >/dev/null 2>&1 || create_environment "$folder"
    local install=("$python" -m pip install --quiet --disable-pip-version-check)
    if command -v uv >/dev/null; then
        install=(env "UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-true}" uv pip install --quiet --python "$python")
    fi
    # Setuptools would write its metadata into the checkout, where installs that run side by side would meet.
    printf '[egg_info]\negg_base = %s\n' "${folder//%/%%}" >"$folder/setuptools.cfg"
    (cd "$root" && DIST_EXTRA_CONFIG=$folder/setuptools.cfg "${install[@]}" --upgrade --editable ".${extras:+[$extras]}" "$@") ||
        fail "could not install the dependencies. To use a Python that has them, set PALLAS_KERNELS_PYTHON."
    echo "$stamp" >"$folder/installed"
}

# prepare_oldest [CUDA_EXTRA]: the tests' environment, on the oldest supported JAX.
prepare_oldest() {
    local oldest
    oldest=$(sed -n 's/^ *"jax>=\(.*\)",$/\1/p' "$root/pyproject.toml")
    prepare .venv-oldest "test,${1:-offline}" "jax==$oldest"
}

# prepare_cuda [CUDA_EXTRA]: the same on the JAX that a GPU user gets, which is the newest with a CUDA plugin.
prepare_cuda() {
    prepare .venv-cuda "test,${1:-offline}"
}

# Prints why this machine cannot compile for TPUs, or nothing. $python is any interpreter with pip.
tpu_obstacle() {
    if ! unshare -rn true 2>/dev/null; then
        echo "libtpu is loaded only inside a network namespace, and none can be made here"
    elif [[ ! -f $root/.venv-tpu/installed ]] && ! "$python" -m pip index versions libtpu >/dev/null 2>&1; then
        echo "the package index offers no libtpu for this machine"
    fi
}

# Sets $python to an environment of libtpu's own, or says why it cannot and returns 1. A failed install exits.
prepare_tpu() {
    local obstacle
    obstacle=$(tpu_obstacle)
    if [[ -n $obstacle ]]; then
        echo "warning: nothing is compiled for TPUs: $obstacle." >&2
        return 1
    fi
    prepare .venv-tpu tpu
}

# use_own_python EXTRAS: succeeds if the user named an interpreter, or if python3 lacks nothing.
use_own_python() {
    python=${PALLAS_KERNELS_PYTHON:-python3}
    if [[ -n ${PALLAS_KERNELS_PYTHON:-} ]]; then
        is_recent_python "$python" || fail "PALLAS_KERNELS_PYTHON=$python is not Python 3.12 or later."
    else
        is_recent_python "$python" && "$python" "$root/scripts/is_ready.py" "$@"
    fi
}
