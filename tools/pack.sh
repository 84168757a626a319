#!/usr/bin/env bash
# Packs a program that has been built, and compiles nothing. See docs/install.md.
set -euo pipefail
shopt -s inherit_errexit nullglob
export LC_ALL=C
umask 022

die() { echo "pack: $*" >&2; exit 1; }

(($# == 2 || $# == 3)) || die "usage: tools/pack.sh BUILD_FOLDER OUTPUT_FOLDER [NAME_SUFFIX]"
readonly build=$1 output=$2 suffix=${3:+-$3}
[[ -x $build/lockstep ]] || die "$build/lockstep has not been built"
for tool in patchelf dpkg-query; do
  command -v "$tool" >/dev/null || die "$tool is needed"
done

# Left to the system. The C++ runtime is among them because it would need a newer glibc than all
# the rest, and would take the place of the one that a sidecar was built with.
readonly system_packages='libc6|libstdc\+\+6|libgcc-s1'

# cached NAME: the value of a variable in the build's cache.
cached() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }

# add_licences PATH...: copies the licence of the package that owns each file, and prints the
# path, the source package and its version. Files of $system_packages are passed over.
add_licences() {
  local path package source line
  local -A owners sources
  # dpkg may know a file under /usr by its old name without it.
  while read -r line; do
    path=${line##*: }
    owners[${path#/usr}]=${line%%: *}
  done < <(dpkg-query --search "$@" "${@#/usr}" 2>/dev/null)
  while read -r package source; do
    sources[$package]=$source
  done < <(dpkg-query --show -f '${binary:Package} ${source:Package} ${source:Version}\n')
  for path; do
    package=${owners[${path#/usr}]:-}
    [[ -n $package ]] || die "no Debian package owns $path, so its licence is unknown"
    [[ ${package%:*} =~ ^($system_packages)$ ]] && continue
    source=${sources[$package]}
    cp "/usr/share/doc/${package%:*}/copyright" "$licences/${source% *}"
    echo "$path $source"
  done
}

add_libraries() {
  local name path source needed kept
  local -A names
  needed=$(env -u LD_LIBRARY_PATH -u LD_PRELOAD ldd "$build/lockstep")
  [[ $needed != *"not found"* ]] || die "$build/lockstep lacks a library: see ldd"
  while read -r name _ path _; do
    names[$(realpath "$path")]=$name
  done < <(grep ' => ' <<<"$needed")
  # The folders stand for the libraries that are only headers.
  kept=$(add_licences "${!names[@]}" "$(cached Boost_DIR)" "$(cached CLI11_DIR)" \
    "$(cached nlohmann_json_DIR)")
  while read -r path source; do
    if [[ -d $path ]]; then echo "headers $source"; continue; fi
    install -D -m 644 "$path" "$libraries/${names[$path]}"
    echo "library ${names[$path]} $source"
  done <<<"$kept" | sort
  # Debian's files name the common licences and do not repeat them.
  cp -RL /usr/share/common-licenses "$licences"
}

add_cuda() {
  local nvcc version toolkit terms
  nvcc=$(cached CMAKE_CUDA_COMPILER)
  version=$("$nvcc" --version | sed -n 's/.*, V\([0-9.]*\)$/\1/p')
  echo "cuda $version"
  case $version in
    12.*) echo "driver 525" ;;
    13.*) echo "driver 580" ;;
    *) die "the oldest driver for CUDA $version is unknown: add it to $0" ;;
  esac
  echo "kernels $(cached LOCKSTEP_CUDA_ARCHITECTURES |
    sed -E 's/([^;]+)/sm_\1/g; s/sm_([^;]+)-virtual/compute_\1/g; s/;/ /g')"

  # The compiler is asked for its folder, since the one on the PATH may be a script that calls it.
  toolkit=$("$nvcc" --dryrun -E -x cu /dev/null 2>&1 | sed -n 's|^#\$ _HERE_=\(.*\)/bin$|\1|p')
  # CUDA's runtime is linked in. Where its terms are depends on who packaged the toolkit.
  for terms in "$toolkit"/EULA.txt "$toolkit"/dist-info/nvidia_cuda_runtime*/licenses/* \
    /usr/share/doc/{cuda-cudart-"${version%%.*}"*,nvidia-cuda-toolkit}/copyright; do
    if [[ -f $terms ]]; then cp "$terms" "$licences/cuda"; return; fi
  done
  die "the licence of the CUDA toolkit in $toolkit was not found"
}

# newest_needed FAMILY: the newest version of such symbols that any file of the bundle needs.
newest_needed() {
  objdump --private-headers "$tree/bin/lockstep" "$libraries"/* |
    sed -n "s/^ .* $1_\([0-9.]*\)$/\1/p" | sort --version-sort | tail -n 1
}

root=$(cached CMAKE_HOME_DIRECTORY)
version=$(cached CMAKE_PROJECT_VERSION)
name=lockstep-$version-linux-$(uname -m)$suffix
mkdir -p "$output"
work=$(mktemp -d "$output/.pack.XXXXXX")
trap 'rm -rf "$work"' EXIT
tree=$(realpath "$work")/$name
libraries=$tree/lib/lockstep
licences=$tree/share/doc/lockstep/licences

# By component, so that the list of files from a real installation is not overwritten.
for component in program sidecar; do
  DESTDIR='' cmake --install "$build" --component "$component" --prefix "$tree" --strip >/dev/null
done
install "$root/deploy/install.sh" "$tree"
mkdir "$licences"
add_libraries >"$work/libraries"
# An RPATH, unlike a RUNPATH, serves the libraries' own needs too, and precedes LD_LIBRARY_PATH.
# shellcheck disable=SC2016
patchelf --force-rpath --set-rpath '$ORIGIN/../lib/lockstep' "$tree/bin/lockstep"
for library in "$libraries"/*; do patchelf --remove-rpath "$library"; done

{
  echo "format 1"
  echo "version $version"
  echo "commit $(git -C "$root" describe --always --dirty 2>/dev/null || echo unknown)"
  echo "machine $(uname -m)"
  echo "glibc $(newest_needed GLIBC)"
  echo "glibcxx $(newest_needed GLIBCXX)"
  sed -n 's/^#define LOCKSTEP_SIDECAR_ABI/sidecar_abi/p' "$root/src/sidecar/abi.h"
  if [[ $(cached LOCKSTEP_CUDA) =~ ^(ON|on|TRUE|true|YES|yes|1)$ ]]; then add_cuda; fi
  cat "$work/libraries"
  (cd "$tree" && find . -type f -printf '%P\0' | sort -z | xargs -0 sha256sum --tag)
} >"$work/MANIFEST"
mv "$work/MANIFEST" "$tree"

tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$work/$name.tar.gz" "$name"
(cd "$work" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
mv "$work/$name".tar.gz* "$tree/install.sh" "$output"
echo "$output/$name.tar.gz"
