# shellcheck shell=bash
# Set-up that the scripts share. The caller sets $repo.

fail() {
  echo "error: $*" >&2
  exit 1
}

need_root() {
  [ "$(id -u)" = 0 ] || fail "this needs root. Run it with sudo."
}

apt_lists() {
  command -v apt-get >/dev/null || fail "this needs $*. Install that with your package manager."
  [ -n "${apt_is_updated:-}" ] || apt-get update -qq
  apt_is_updated=1
}

enabled_units() {
  find /etc/systemd/system -type l 2>/dev/null | sort
}

# need_packages NAME...: installs Debian packages, and neither starts nor enables a service that comes with them.
need_packages() {
  local name missing=()
  for name; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null)" = installed ] || command -v "$name" >/dev/null || missing+=("$name")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing ${missing[*]} ..." >&2
  apt_lists "${missing[*]}"
  (
    local policy=/usr/sbin/policy-rc.d before
    before=$(enabled_units || true)
    if [ ! -e $policy ]; then
      trap 'rm -f $policy' EXIT
      printf '#!/bin/sh\nexit 101\n' >$policy && chmod 755 $policy
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    comm -13 <(echo "$before") <(enabled_units) | xargs -r -d '\n' rm -f
  )
}

# unpack PACKAGE FOLDER: takes a package's files without installing it, so that no service of its own is enabled.
unpack() {
  [ ! -d "$2" ] || return 0
  echo "Unpacking $1 ..." >&2
  apt_lists "$1"
  rm -rf "$2.new" && mkdir -p "$2.new"
  (cd "$2.new" && apt-get download -qq -o APT::Sandbox::User=root "$1" && dpkg-deb -x ./*.deb . && rm ./*.deb)
  mv "$2.new" "$2"
}

need_python() {
  [ -x "$(command -v "$1")" ] || need_packages python3
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "$1 is older than 3.11. Name a newer one in PYTHON."
  "$1" -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
}

# What the GPU tests and benchmarks run: OpenCL and OpenGL on the CPU, and programs that use them.
need_gpu_packages() {
  need_packages pocl-opencl-icd ocl-icd-opencl-dev opencl-c-headers clinfo clpeak hashcat \
    xvfb mesa-utils libgl1-mesa-dri libegl1 glmark2-es2-x11
}

# need_postgres: the server's programs, with no cluster, service or account.
need_postgres() {
  local server libraries
  if compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null || [ -d .cache/postgres ]; then return; fi
  apt_lists PostgreSQL
  server=$(apt-cache depends postgresql | awk '$1 == "Depends:" { print $2 }')
  mapfile -t libraries < <(apt-cache depends "$server" | awk '$1 == "Depends:" && $2 ~ /^lib/ && $2 !~ /llvm/ { print $2 }')
  need_packages "${libraries[@]}"
  unpack "$server" .cache/postgres
}

# need_conda FOLDER PACKAGE...: programs from conda-forge, in a folder of their own.
need_conda() {
  [ ! -e "$1/.complete" ] || return 0
  command -v micromamba >/dev/null || fail "this needs micromamba, to fetch ${*:2}. Put that on the PATH."
  echo "Installing ${*:2} ..." >&2
  micromamba create --quiet --yes --prefix "$PWD/$1" --override-channels --channel conda-forge "${@:2}" >/dev/null
  touch "$1/.complete"
}

# Docker and Podman, with no service.
need_engines() {
  need_packages podman runc
  if [ ! -d .cache/docker ]; then
    unpack docker.io .cache/docker.part
    unpack containerd .cache/containerd.part
    cp -a .cache/containerd.part/. .cache/docker.part && rm -r .cache/containerd.part && mv .cache/docker{.part,}
  fi
  unpack busybox-static .cache/guest/busybox
}

need_hpc() {
  need_packages hpcc openmpi-bin libopenmpi-dev
  need_conda .cache/apptainer 'apptainer=1.4'
}

need_kubernetes() {
  need_conda .cache/kubernetes kubernetes-{server,client,node}=1.34 etcd
}

# copy_source FOLDER: to build from, so that a build leaves nothing in the checkout.
copy_source() {
  mkdir "$1"
  tar --create --directory "${repo:?}" --exclude node_modules pyproject.toml setup.py README.md qosagent controllers master |
    tar --extract --no-same-owner --no-same-permissions --directory "$1"
}

need_node() {
  command -v node >/dev/null || need_packages nodejs
  need_packages npm
}

# need_console: the checkout's master/console/static, built again only if its sources have changed.
need_console() {
  local bundle=("${PYTHON:-/usr/bin/python3}" -I "${repo:?}/master/console/bundle.py")
  ! "${bundle[@]}" --is-fresh || return 0
  need_node
  echo "Bundling the console ..." >&2
  "${bundle[@]}"
}

# need_console_tools: the checkout's node_modules, for `npm run check` and the browser's tests.
need_console_tools() {
  local web=${repo:?}/master/console/web
  need_node
  [ "$web/node_modules/.package-lock.json" -nt "$web/package-lock.json" ] ||
    (cd "$web" && npm ci --ignore-scripts --include=dev --prefer-offline --no-audit --no-fund --loglevel=error >/dev/null)
}

# need_venv EXTRA: a virtual environment in .venv with this checkout, which is the current folder.
need_venv() {
  local venv=${repo:?}/.venv stamp
  stamp=$venv/.installed-$(cat pyproject.toml setup.py - <<<"$repo" | cksum | cut -d ' ' -f 1)
  if [ ! -f "$stamp$1" ]; then
    echo "Installing Python packages into $venv ..." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-/usr/bin/python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    touch "$stamp" "$stamp$1"
  fi
}

# build_if_stale OUTPUT SOURCES
build_if_stale() {
  if [ ! -f "$1" ] || [ -n "$(find "$2" -type f ! -name '*.pyc' -newer "$1")" ]; then
    "${repo:?}/.venv/bin/python" "$2/build.py"
  fi
}

# workbench [EXTRA [FUNCTION]]: a virtual environment in .venv with this checkout, and the programs that make load, all on
# the PATH. The function runs while pip does.
workbench() {
  local venv=${repo:?}/.venv
  need_root
  cd "$repo" || exit
  need_python "${PYTHON:-/usr/bin/python3}"
  need_packages gcc libc6-dev stress-ng redis-tools iperf3 iproute2 nftables
  "${2:-true}" &
  need_venv "${1:-}"
  wait $!
  build_if_stale qosagent/gpu/libqosgpu.so qosagent/gpu/shim
  build_if_stale qosagent/pool/qos-lender qosagent/pool/remote
  # Debian's redis-server package is a service and a link; the program itself is in redis-tools.
  command -v redis-server >/dev/null || ln -sf "$(command -v redis-check-rdb)" "$venv/bin/redis-server"
  "$venv/bin/python" -m compileall -q qosagent controllers
  export PATH=$venv/bin:$PATH
}
