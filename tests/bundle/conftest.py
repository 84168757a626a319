"""A user's machine with few tools, and small bundles whose program is a script."""

import hashlib
import io
import os
import platform
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

INSTALLER = Path(__file__).resolve().parents[2] / "deploy" / "install.sh"
TOOLS = """cat cut date getconf gzip head id ln mkdir mktemp mv readlink realpath rm sha256sum sort
           stat sync tar tr uname""".split()
PROGRAM = """#!/bin/sh
case $1 in
  --version) echo lockstep %s ;;
  *) echo "self-test: $*"; exit "${DOCTOR_EXIT:-0}" ;;
esac
"""


class Machine:
    """Its PATH holds only TOOLS, and what a test adds."""

    def __init__(self, home):
        self.home = home
        self.prefix = home / "my [new] prefix"
        self.program = self.prefix / "bin" / "lockstep"
        self.store = self.prefix / "lib" / "lockstep"
        self.tools = home / "tools"
        self.tools.mkdir()
        for name in TOOLS:
            (self.tools / name).symlink_to(shutil.which(name))

    def add_tool(self, name, script):
        (self.tools / name).unlink(missing_ok=True)
        (self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / name).chmod(0o755)

    def add_cards(self, *capabilities, driver="580.65.06"):
        cards = "".join(f"echo '{each}, NVIDIA Card {each}'; " for each in capabilities)
        self.add_tool(
            "nvidia-smi",
            f"case $1 in *=driver_version) echo {driver} ;; *=compute_cap,name) {cards} ;; esac",
        )

    def run(self, *command, **variables):
        return subprocess.run(
            command,
            env={"PATH": self.tools, "HOME": self.home} | variables,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
            start_new_session=True,
        )

    def command(self, *arguments):
        return ["/bin/sh", INSTALLER, "--prefix", self.prefix, *arguments]

    def install(self, *arguments, **variables):
        done = self.run(*self.command(*arguments), **variables)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def refusal(self, *arguments, code=1, **variables):
        """The error of an installer that has changed nothing."""
        before = self.state()
        done = self.run(*self.command(*arguments), **variables)
        assert done.returncode == code, done.stderr
        assert self.state() == before
        assert done.stderr.splitlines()[-1].startswith("error: ")
        return done.stderr.splitlines()[-1]

    def state(self):
        return {
            path: os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            for path in self.home.rglob("*")
        }

    def version(self):
        return self.run(self.program, "--version").stdout.removeprefix("lockstep ").strip()

    def bundle(self, version, files=None, after_sums=None, entries=(), **fields):
        """Makes an archive. A file or field that is None is left out."""
        files = {
            "bin/lockstep": (PROGRAM % version).encode(),
            "lib/lockstep/libone.so.1": b"one",
            "install.sh": INSTALLER.read_bytes(),
        } | (files or {})
        fields = {
            "format": 1,
            "version": version,
            "machine": platform.machine(),
            "glibc": platform.libc_ver()[1],
            "sidecar_abi": 1,
            "driver": 580,
            "kernels": "sm_86 sm_90a",
            "library": "libone.so.1 one 1.0-1",
        } | fields
        lines = [f"{key} {value}\n" for key, value in fields.items() if value is not None]
        lines += [f"SHA256 ({name}) = {sha256(data)}\n" for name, data in files.items() if data]
        files |= {"MANIFEST": "".join(lines).encode()} | (after_sums or {})

        archive = self.home / f"lockstep {version}.tar.gz"
        with tarfile.open(archive, "w:gz") as tar:
            for name, data in files.items():
                if data is not None:
                    entry = tarfile.TarInfo(f"lockstep-{version}/{name}")
                    entry.size, entry.mode = len(data), 0o755
                    tar.addfile(entry, io.BytesIO(data))
            for entry in entries:
                tar.addfile(entry)
        Path(f"{archive}.sha256").write_text(f"{sha256(archive.read_bytes())}  {archive.name}\n")
        return archive


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def bare(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def machine(bare):
    """Version 1 is active."""
    bare.install(bare.bundle("1"))
    return bare
