# Sourced by the scripts. Whatever it installs goes under build/, and needs no root.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
preset=${KVCACHE_PRESET:-release}
build=$root/build/$preset
tools=$root/build/tools
jobs=$(getconf _NPROCESSORS_ONLN)
export PATH=$tools/bin:$PATH:$root/build/deps/bin:$root/build/valkey/bin

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
has() { command -v "$1" >/dev/null; }

# Installs PyPI packages into a virtual environment of the project's own.
pip_install() {
  say "Installing $* from PyPI into ${tools#"$root/"}"
  has python3 || die "python3 is needed to install $*"
  if [[ -x $tools/bin/pip ]] || python3 -m venv "$tools" >/dev/null 2>&1; then
    "$tools/bin/pip" install --quiet "$@"
  else # Debian ships venv without its pip
    python3 -m venv --without-pip "$tools" && python3 -m pip --python "$tools/bin/python" install --quiet "$@"
  fi || die "could not install $*: that takes a network, and Python's venv or pip"
}

# Installs conda-forge packages, without their dependencies, so that the system's C++ runtime stays in use.
conda_install() {
  local prefix=${conda_prefix:-$root/build/deps}
  say "Installing $* from conda-forge into ${prefix#"$root/"}"
  if has micromamba; then
    local verb=install
    [[ -d $prefix/conda-meta ]] || verb=create
    micromamba "$verb" --quiet --yes --no-deps --override-channels --channel conda-forge --prefix "$prefix" "$@" >&2
  else
    "$tools/bin/python" -c 'import rattler' 2>/dev/null || pip_install py-rattler==0.22.0
    "$tools/bin/python" "$root/scripts/lib/conda_install.py" "$prefix" "$@"
  fi || die "could not install $*"
}

# Apart from build/deps, so that the programs do not link against its OpenSSL.
fetch_valkey() { has valkey-server || conda_prefix=$root/build/valkey conda_install valkey-server=9.1.0 openssl=3; }

has_cmake() {
  has cmake && [[ $(printf '3.21\n%s\n' "$(cmake --version | awk 'NR == 1 { print $3 }')" | sort -V | head -n 1) == 3.21 ]]
}

find_build_tools() {
  has "${CXX:-c++}" || die "no C++ compiler: install g++ 12 or clang 14 or later, or set CXX"
  has_cmake || pip_install cmake
  has ninja || has make || pip_install ninja
  if has ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
}

# Prints a Python that has jinja2. Only chat templates need one, so a build goes on without.
jinja_python() {
  python3 -I -c 'import jinja2, sys
assert [*map(int, jinja2.__version__.split(".")[:3])] >= [3, 1, 6]
print(sys.executable)' 2>/dev/null && return
  (pip_install jinja2==3.1.6 >&2) || say "warning: without jinja2, kvcache-decode needs --raw"
  echo "$tools/bin/python"
}

# Has the CUDA programs built wherever there is nvcc, even without a GPU.
want_nvcc() { if has nvcc; then export KVCACHE_CUDA=${KVCACHE_CUDA:-ON}; fi; }

# Arguments go to CMake. CUDA programs are built where there is a GPU, or as KVCACHE_CUDA (ON or OFF) says.
configure() {
  find_build_tools
  local cuda=OFF
  has nvcc && nvidia-smi -L >/dev/null 2>&1 && cuda=ON
  set -- -DKVCACHE_BUILD_CUDA="${KVCACHE_CUDA:-$cuda}" -DKVCACHE_QUICK="${KVCACHE_QUICK:-OFF}" \
    -DKVCACHE_JINJA_PYTHON="$(jinja_python)" "$@"

  local log=$build/configure.log missing=$build/missing-packages.txt
  mkdir -p "$build"
  rm -f "$missing"
  cmake -S "$root" --preset "$preset" "$@" >"$log" 2>&1 && return
  if [[ -s $missing ]]; then
    # shellcheck disable=SC2046 # one word a package
    conda_install $(<"$missing")
    rm -f "$root"/build/deps/lib/libcurl.* # the system's own knows its certificates, and has its dependencies
    cmake -S "$root" --preset "$preset" "$@" >"$log" 2>&1 && return
  fi
  cat "$log" >&2
  die "CMake could not configure the build"
}

# Builds the named targets, or all.
build_targets() {
  configure
  cmake --build "$build" --parallel "$jobs" ${1:+--target} "$@" >&2
}

# Keeps the output of one of the project's programs in a file, unless it is there already.
measure() {
  [[ -s $1 ]] && return
  mkdir -p "$(dirname "$1")"
  build_targets "$2"
  "$build/bin/$2" "${@:3}" >"$1.unfinished"
  mv "$1.unfinished" "$1"
}

# Runs a script of scripts/lib that draws.
plot() {
  "$tools/bin/python" -c 'import matplotlib' 2>/dev/null || pip_install matplotlib
  "$tools/bin/python" "$root/scripts/lib/$1" "${@:2}"
}
