#!/usr/bin/env bash
# Usage: install_environment.sh SPECIFICATION FOLDER
#
# Makes FOLDER/environment match a conda SPECIFICATION, without root. A copy of the specification
# inside the environment marks success, so an interrupted run is repeated.
set -euo pipefail

specification=$1
folder=$2
prefix=$folder/environment
release=${TROUPE_MICROMAMBA_RELEASE:-https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0}

fail() {
  echo "dev: $*" >&2
  exit 1
}

fetch() {
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --output "$2" "$1"
  elif command -v wget >/dev/null; then
    wget --quiet --output-document "$2" "$1"
  else
    fail "install one of micromamba, mamba, conda, curl or wget"
  fi || fail "cannot download $1"
}

download_micromamba() {
  local download=$folder/micromamba.download published actual
  echo "dev: downloading micromamba from $release"
  fetch "$release/micromamba-linux-64.sha256" "$download"
  published=$(awk '{ print $1; exit }' "$download")
  fetch "$release/micromamba-linux-64" "$download"
  actual=$(sha256sum <"$download" | awk '{ print $1 }')
  if [[ $actual != "$published" ]]; then
    rm "$download"
    fail "micromamba's checksum is $actual, but its release publishes $published"
  fi
  chmod +x "$download"
  mv "$download" "$folder/micromamba"
}

install() {
  local installer exists=false
  if ! installer=$(type -P micromamba || type -P mamba || type -P conda); then
    installer=$folder/micromamba
    [[ -x $installer ]] || download_micromamba
  fi
  if [[ -f $prefix/conda-meta/history ]]; then exists=true; else rm -rf "$prefix"; fi

  local command
  case ${installer##*/},$exists in
    micromamba,false) command=(create --root-prefix "$folder/mamba") ;;
    micromamba,true) command=(install --root-prefix "$folder/mamba") ;;
    *,false) command=(env create) ;;
    *,true) command=(env update) ;;
  esac
  echo "dev: installing ${specification##*/} into $prefix with ${installer##*/}"
  # Not every version of each has a --yes flag for these commands.
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$installer" "${command[@]}" --quiet --prefix "$prefix" --file "$specification"
  cp "$specification" "$prefix/environment.yml"
}

[[ $(uname -sm) == "Linux x86_64" ]] || fail "the environment is for Linux on x86-64"
mkdir -p "$folder"
exec 9>"$folder/install.lock"
flock 9
# Standard output belongs to the command that needs the environment.
cmp -s "$specification" "$prefix/environment.yml" || install >&2
