#!/bin/sh
# Installs a Lockstep bundle, with only coreutils, tar and gzip. See docs/install.md.
#
# Each installation is a new folder that never changes, with a link to the one before it. The only
# step that takes effect is one rename of the link `current`. So no lock is needed, and a kill at
# any point leaves one whole version active.
set -euf
export LC_ALL=C
unset GZIP TAR_OPTIONS
umask 022

usage() {
  cat <<'END'
usage: sh install.sh ARCHIVE [OPTIONS]      check a bundle, then make it the active version
       sh install.sh --rollback [OPTIONS]   the same for the version before the active one

  --prefix FOLDER   where bin/lockstep goes: by default ~/.local, or /usr/local for root, or
                    the prefix that this script is installed in
  --sums FILE       the archive's SHA-256 sum: by default ARCHIVE.sha256
  --device auto     warn if no GPU is visible, and refuse one that cannot be used (the default)
           cuda     also refuse a machine without a GPU
           cpu      do not check the GPU
END
}

say() { printf '%s\n' "$*" >&2; }
warn() { say "warning: $*"; }
die() { say "error: $*"; exit 1; }
wrong_use() { say "error: $* (see --help)"; exit 2; }

newline='
'

# at_least HAVE NEED: compares versions.
at_least() { printf '%s\n' "$2" "$1" | sort -V -C; }

# field FOLDER KEY: the rest of each line that the key begins in a bundle's manifest.
field() {
  while read -r key rest; do
    if [ "$key" = "$2" ]; then printf '%s\n' "$rest"; fi
  done <"$1/MANIFEST"
}

# --- The archive.

check_outer_sum() {
  [ -f "$archive" ] || die "$archive is not a file"
  [ -f "$sums" ] || die "$sums is missing: put it beside the archive, or name it with --sums"
  sum=$(sha256sum <"$archive")
  # Only the digits count, so names, line ends, letter case and UTF-16 do not matter.
  case $(tr -d '\000' <"$sums" | tr A-F a-f) in
    *"${sum%% *}"*) ;;
    *) die "the SHA-256 sum of $archive is not in $sums: download both again" ;;
  esac
}

# unpack FOLDER. With only plain files and folders, and no `..`, nothing can land outside it.
unpack() {
  gzip -dc <"$archive" >"$work/tar" || die "$archive cannot be unpacked"
  entries=$(tar -tvf - <"$work/tar") || die "$archive is not a tar archive"
  printf '%s\n' "$entries" | while read -r entry; do
    case $entry in
      [-d]*) ;;
      *) die "the archive holds what is neither a file nor a folder: $entry" ;;
    esac
  done
  paths=$(tar -tf - <"$work/tar")
  printf '%s\n' "$paths" | while IFS= read -r path; do
    case $path/ in
      */../* | *[!A-Za-z0-9._+/-]*) ;;
      lockstep-*/*) continue ;;
    esac
    die "the archive holds a path that no bundle has: $path"
  done
  mkdir "$1"
  (cd "$1" && tar -xmf - --strip-components=1 --no-same-owner --no-same-permissions) \
    <"$work/tar" || die "$archive cannot be unpacked in $store"
}

check_all_listed() {
  listed=$(field "$1" SHA256)
  for path in $paths; do
    case ${path#*/} in '' | */ | MANIFEST) continue ;; esac
    case $listed in
      *"(${path#*/}) = "*) ;;
      *) die "the manifest has no sum for ${path#*/}" ;;
    esac
  done
}

# --- A bundle's folder, which each of these takes.

check_manifest() {
  [ -f "$1/MANIFEST" ] || die "the bundle has no MANIFEST"
  [ "$(field "$1" format)" = 1 ] ||
    die "the manifest is not of format 1: use the install.sh that came with the bundle"
  required="version machine glibc sidecar_abi"
  if [ -n "$(field "$1" kernels)" ]; then required="$required driver"; fi
  for name in $required; do
    case $(field "$1" "$name") in
      '' | [.-]* | *[!A-Za-z0-9._+-]*) die "the manifest has no valid $name" ;;
    esac
  done
}

# Prints the first file that differs from its sum, or nothing.
first_damaged() {
  field "$1" SHA256 | while read -r rest; do printf 'SHA256 %s\n' "$rest"; done |
    (cd "$1" && sha256sum --check --strict --quiet 2>/dev/null || echo MANIFEST) |
    cut -d : -f 1 | head -n 1
}

check_inner_sums() {
  damaged=$(first_damaged "$1")
  [ -z "$damaged" ] || die "$damaged is missing from the bundle, or differs from its SHA-256 sum"
}

check_abi() {
  wanted="Linux $(field "$1" machine)"
  [ "$(uname -sm)" = "$wanted" ] || die "the bundle is for $wanted, and this is $(uname -sm)"
  wanted=$(field "$1" glibc)
  # Without getconf, which comes with glibc, check_libraries finds the same fault.
  command -v getconf >/dev/null || return 0
  found=$(getconf GNU_LIBC_VERSION 2>/dev/null) ||
    die "the bundle needs glibc $wanted or newer, and this system has another C library"
  at_least "${found#glibc }" "$wanted" ||
    die "the bundle needs glibc $wanted or newer, and this system has $found: build from source"
}

check_libraries() {
  # The system's own copy would hide the loss of one.
  for name in $(field "$1" library | cut -d ' ' -f 1); do
    [ -f "$1/lib/lockstep/$name" ] || die "the bundle lacks its library $name"
  done
  cause=$(LD_BIND_NOW=1 "$1/bin/lockstep" --version 2>&1 </dev/null) && return
  cause=${cause%%"$newline"*}
  die "the program cannot start here: ${cause##*"/bin/lockstep: "}"
}

# runs_on CAPABILITY KERNELS...: machine code serves later cards of its generation, and PTX all
# later cards. With the suffix `a`, either serves one card.
runs_on() {
  have=$1
  shift
  for kernel; do
    level=${kernel#*_}
    level=${level%[af]}
    case $kernel in
      *a) [ "$have" -eq "$level" ] ;;
      sm_* | *f) [ "$have" -ge "$level" ] && [ "${have%?}" = "${level%?}" ] ;;
      *) [ "$have" -ge "$level" ] ;;
    esac && return
  done
  return 1
}

query_gpus() { nvidia-smi --query-gpu="$1" --format=csv,noheader </dev/null; }

without_gpu() {
  [ "$device" = auto ] || die "--device cuda was given, but $*"
  warn "$*, so Lockstep will run on the CPU"
}

# Sets `device` to cuda if a card can be used.
check_gpu() {
  [ "$device" != cpu ] || return 0
  kernels=$(field "$1" kernels)
  [ -n "$kernels" ] || { without_gpu "the bundle has no GPU kernels"; return; }
  command -v nvidia-smi >/dev/null ||
    { without_gpu "no NVIDIA GPU is visible (there is no nvidia-smi)"; return; }
  found=$(query_gpus driver_version 2>&1) ||
    { without_gpu "no NVIDIA GPU is visible (${found%%"$newline"*})"; return; }

  found=${found##*"$newline"} wanted=$(field "$1" driver)
  at_least "$found" "$wanted" ||
    die "the bundle needs NVIDIA's driver $wanted or newer, and this is $found; $without_card"
  cards=$(query_gpus compute_cap,name) || die "nvidia-smi cannot list the cards; $without_card"
  usable='' unusable=''
  while IFS=', ' read -r capability card; do
    # shellcheck disable=SC2086
    if runs_on "${capability%.*}${capability#*.}" $kernels 2>/dev/null; then
      usable=yes
    else
      unusable="the bundle's kernels ($kernels) do not run on $card (capability $capability)"
    fi
  done <<END
$cards
END
  [ -n "$usable" ] || die "$unusable; $without_card"
  [ -z "$unusable" ] || warn "$unusable"
  device=cuda
}

check_system() {
  check_abi "$1"
  check_libraries "$1"
  check_gpu "$1"
  hint=''
  [ "$device" != cuda ] || hint="; if a server holds the GPU, $without_card"
  "$1/bin/lockstep" doctor --device "$device" </dev/null >&2 ||
    die "the self-test, lockstep doctor --device $device, failed$hint"
}

# --- The prefix.

make_work_folder() {
  if [ -e "$command" ] || [ -L "$command" ]; then
    case $(readlink "$command") in
      */lib/lockstep/current/bin/lockstep) ;;
      *) die "$command did not come from a bundle: remove it, or choose another --prefix" ;;
    esac
  fi
  work=$({ mkdir -p "$prefix/bin" "$store" && mktemp -d "$store/.new-XXXXXX"; } 2>/dev/null) ||
    die "cannot write in $prefix: use sudo, or choose another --prefix"
  trap 'rm -rf "$work"' EXIT
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 143' TERM
}

# Those of installers that were killed. One under a day old may be at work.
remove_stale_work_folders() {
  set +f
  for folder in "$store"/.new-*; do
    changed=$(stat -c %Y "$folder" 2>/dev/null) || continue
    if [ $(($(date +%s) - changed)) -gt 86400 ]; then rm -rf "$folder" || true; fi
  done
  set -f
}

# activate NAME
activate() {
  ln -sfT "$store/current/bin/lockstep" "$command"
  ln -s "$1" "$work/current"
  sync -f "$work" # so that a loss of power cannot leave the link without the files
  mv -T "$work/current" "$store/current"
  say "Lockstep $(field "$store/$1" version) is active: $command"
  case :$PATH: in
    *:"$prefix/bin":*) ;;
    *) say "Add $prefix/bin to your PATH." ;;
  esac
}

install_archive() {
  check_outer_sum
  make_work_folder
  remove_stale_work_folders
  new=$work/bundle
  unpack "$new"
  check_manifest "$new"
  check_all_listed "$new"
  check_inner_sums "$new"
  check_system "$new"

  active=$(readlink "$store/current") || active=''
  if [ "$(cat "$new/MANIFEST")" = "$(cat "$store/$active/MANIFEST" 2>/dev/null)" ]; then
    # The same bundle again: keep it, or replace a damaged copy, which is nothing to go back to.
    [ -n "$(first_damaged "$store/$active")" ] || { activate "$active"; return; }
    active=$(readlink "$store/$active/previous") || active=''
  fi
  if [ -n "$active" ]; then ln -s "../${active#../}" "$new/previous"; fi
  name=$(field "$new" version)-${work##*-}
  mv -T "$new" "$store/$name"
  activate "$name"
}

roll_back() {
  old=$(readlink "$store/current/previous") || die "$prefix has no earlier version to go back to"
  old=$store/${old#../}
  [ -d "$old" ] || die "the earlier version, $old, has been removed"
  make_work_folder
  check_manifest "$old"
  check_inner_sums "$old"
  check_system "$old"
  activate "${old##*/}"
}

archive='' sums='' prefix='' device=auto rollback=''
without_card="--device cpu installs it all the same"
while [ $# -gt 0 ]; do
  option=$1
  shift
  case $option in
    --prefix=* | --sums=* | --device=*) set -- "${option%%=*}" "${option#*=}" "$@"; continue ;;
    --prefix | --sums | --device) [ -n "${1:-}" ] || wrong_use "$option needs a value" ;;
  esac
  case $option in
    --prefix) prefix=$1; shift ;;
    --sums) sums=$1; shift ;;
    --device) device=$1; shift ;;
    --rollback) rollback=yes ;;
    -h | --help) usage; exit ;;
    -*) wrong_use "there is no option $option" ;;
    *) [ -z "$archive" ] || wrong_use "give one archive, not also $option"; archive=$option ;;
  esac
done
case $device in auto | cuda | cpu) ;; *) wrong_use "--device is auto, cuda or cpu" ;; esac
[ "${archive:+yes}" != "$rollback" ] || wrong_use "give an archive or --rollback"
for tool in gzip sha256sum tar; do
  command -v "$tool" >/dev/null || die "$tool is needed"
done

if [ -z "$prefix" ]; then
  script=$(realpath -ms -- "$0")
  case $(id -u):$script in
    */lib/lockstep/*/install.sh) prefix=${script%/lib/lockstep/*}/ ;;
    0:*) prefix=/usr/local ;;
    *) prefix=${HOME:?give --prefix}/.local ;;
  esac
fi
# No shell expands the tilde of --prefix=~/folder.
case $prefix in \~ | \~/*) prefix=$HOME${prefix#?} ;; esac
prefix=$(realpath -ms -- "$prefix")
store=$prefix/lib/lockstep command=$prefix/bin/lockstep sums=${sums:-$archive.sha256}
if [ -n "$rollback" ]; then roll_back; else install_archive; fi
