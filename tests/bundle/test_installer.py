"""deploy/install.sh. Each refusal is also checked to leave every file and link as it was."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest

LIBRARY = "lib/lockstep/libone.so.1"


def test_a_changed_byte_in_the_archive_is_refused(machine):
    archive = machine.bundle("2")
    data = bytearray(archive.read_bytes())
    data[4] ^= 1  # in gzip's time stamp, which nothing else checks
    archive.write_bytes(data)
    assert "SHA-256 sum of" in machine.refusal(archive)


def test_a_sums_file_from_windows_serves(machine):
    for version, encoding in ("2", "utf-8"), ("3", "utf-16"):
        archive = machine.bundle(version)
        beside = Path(f"{archive}.sha256")
        lines = f"{'0' * 64} *other.tar.gz\r\n{beside.read_text()[:64].upper()} *{archive.name}\r\n"
        (machine.home / "SUMS").write_bytes(lines.encode(encoding))
        beside.unlink()
        assert "--sums" in machine.refusal(archive)
        machine.install(archive.name, "--sums=SUMS")
        assert machine.version() == version


@pytest.mark.parametrize(
    "fault, cause",
    [
        ({"after_sums": {LIBRARY: b"onf"}}, f"{LIBRARY} is missing from the bundle, or differs"),
        ({"after_sums": {LIBRARY: None}}, f"{LIBRARY} is missing"),
        ({"after_sums": {"lib/lockstep/libc.so.6": b"c"}}, "no sum for lib/lockstep/libc.so.6"),
        ({"after_sums": {"MANIFEST": None}}, "no MANIFEST"),
        ({"files": {LIBRARY: None}}, "lacks its library libone.so.1"),
        ({"format": 2}, "not of format 1"),
        ({"glibc": None}, "no valid glibc"),
        ({"driver": None}, "no valid driver"),
        ({"glibc": "2.100"}, "needs glibc 2.100"),
        ({"machine": "vax"}, "is for Linux vax"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_bundle_is_refused(machine, fault, cause):
    assert cause in machine.refusal(machine.bundle("2", **fault))
    assert machine.version() == "1"


def test_another_c_library_is_refused(machine):
    machine.add_tool("getconf", "exit 1")
    assert "another C library" in machine.refusal(machine.bundle("2"))


def test_a_library_that_the_system_lacks_is_named(machine):
    program = Path(shutil.copy(shutil.which("true"), machine.home))
    subprocess.run(["patchelf", "--add-needed", "libabsent.so.1", program], check=True)
    archive = machine.bundle("2", files={"bin/lockstep": program.read_bytes()})
    assert "libabsent.so.1" in machine.refusal(archive)


def test_a_failed_self_test_is_refused(machine):
    archive = machine.bundle("2")
    assert "self-test" in machine.refusal(archive, DOCTOR_EXIT="1")
    machine.add_cards("9.0")
    assert "--device cpu installs it" in machine.refusal(archive, DOCTOR_EXIT="1")


def test_nothing_is_unpacked_outside_the_bundles_folder(machine):
    for name in "lockstep-2/../../../out", f"{machine.home}/out", "out", "lockstep-2/a\nb":
        archive = machine.bundle("2", entries=[tarfile.TarInfo(name)])
        assert "a path that no bundle has" in machine.refusal(archive)
    for kind in tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE:
        entry = tarfile.TarInfo("lockstep-2/link")
        entry.type, entry.linkname = kind, str(machine.home)
        archive = machine.bundle("2", entries=[entry])
        assert "neither a file nor a folder" in machine.refusal(archive)


@pytest.mark.parametrize(
    "kernels, good, bad",
    [
        ("sm_86 sm_120", ["8.6", "8.9", "12.1"], ["8.0", "9.0", "10.0", "[N/A]"]),
        ("sm_90a sm_120a", ["9.0"], ["8.9", "12.1"]),
        ("sm_75 compute_90", ["7.5", "9.0", "10.0"], ["7.0", "8.0"]),
    ],
)
def test_a_card_needs_kernels_that_run_on_it(machine, kernels, good, bad):
    archive = machine.bundle("2", kernels=kernels)
    machine.add_cards(*bad)
    assert f"do not run on NVIDIA Card {bad[-1]}" in machine.refusal(archive)
    machine.add_cards(*good)
    said = machine.install(archive)
    assert "self-test: doctor --device cuda" in said and "warning" not in said


def test_one_usable_card_is_enough(machine):
    machine.add_cards("6.1", "9.0")
    assert "warning: the bundle's kernels" in machine.install(machine.bundle("2"))


def test_an_old_driver_is_refused_unless_the_cpu_is_asked_for(machine):
    archive = machine.bundle("2")
    machine.add_cards("9.0", driver="575.57.08")
    assert "driver 580 or newer, and this is 575.57.08" in machine.refusal(archive)
    said = machine.install(archive, "--device", "cpu")
    assert "self-test: doctor --device cpu" in said and "warning" not in said


@pytest.mark.parametrize("cause", ["no nvidia-smi", "No devices were found", "no GPU kernels"])
def test_no_gpu_is_a_warning_unless_one_is_asked_for(bare, cause):
    archive = bare.bundle("1", **({"kernels": None, "driver": None} if "kernels" in cause else {}))
    if "devices" in cause:
        bare.add_tool("nvidia-smi", f"echo {cause}; exit 6")
    warning = bare.install(archive).splitlines()[0]
    assert warning.startswith("warning: ") and cause in warning and "CPU" in warning
    assert cause in bare.refusal(archive, "--device", "cuda")


def test_rollback_goes_back_one_installation_at_a_time(machine):
    for version in "2", "3", "3":
        machine.install(machine.bundle(version))
    assert "self-test" in machine.refusal("--rollback", DOCTOR_EXIT="1")
    for version in "2", "1":
        # The installed copy knows its prefix.
        machine.run("/bin/sh", machine.store / "current" / "install.sh", "--rollback")
        assert machine.version() == version
    assert "no earlier version" in machine.refusal("--rollback")


def test_rollback_refuses_a_version_that_is_damaged_or_gone(machine):
    old = (machine.store / "current").resolve()
    machine.install(machine.bundle("2"))
    (old / LIBRARY).write_text("changed")
    assert LIBRARY in machine.refusal("--rollback")
    shutil.rmtree(old)
    assert "has been removed" in machine.refusal("--rollback")


def test_installing_again_mends_a_damaged_copy(machine):
    archive = machine.bundle("2")
    machine.install(archive)
    machine.program.resolve().unlink()
    machine.install(archive)
    assert machine.version() == "2"
    machine.install("--rollback")
    assert machine.version() == "1"


def test_a_program_from_elsewhere_is_left_alone(bare):
    bare.program.parent.mkdir(parents=True)
    bare.program.write_text("from cmake --install")
    assert "did not come from a bundle" in bare.refusal(bare.bundle("1"))


def test_a_wrong_command_is_explained(bare):
    for arguments in [], ["a", "b"], ["a", "--rollback"], ["--sums"], ["a", "--device=gpu"], ["-x"]:
        assert "--help" in bare.refusal(*arguments, code=2)


def at_each_step(machine, action, *arguments):
    """Runs the installer once for each command of it that writes, with `action` just before that
    one. It yields each run, and then puts the active version back."""
    count = machine.home / "count"
    for name in "ln", "mkdir", "mktemp", "mv", "rm", "gzip":
        machine.add_tool(
            name,
            f"""if [ -n "$STEP" ]; then
                  read -r count <"$HOME/count"; echo $((count + 1)) >"$HOME/count"
                  if [ "$count" = "$STEP" ]; then STEP=; {action}; fi
                fi
                exec {shutil.which(name)} "$@" """,
        )
    current = machine.store / "current"
    active = current.readlink()
    for step in itertools.count():
        count.write_text("0\n")
        done = machine.run(*machine.command(*arguments), STEP=str(step))
        if int(count.read_text()) <= step:
            return
        yield done
        current.unlink()
        current.symlink_to(active)


@pytest.mark.parametrize("rollback", [False, True], ids=["install", "rollback"])
def test_a_kill_at_any_step_leaves_a_whole_version_active(machine, rollback):
    machine.install(machine.bundle("2"))
    argument, new = ("--rollback", "1") if rollback else (machine.bundle("3"), "3")
    versions = []
    for done in at_each_step(machine, "kill -s KILL 0", argument):
        assert done.returncode == -signal.SIGKILL
        versions.append(machine.version())
    # The switch is the last step but for tidying up.
    assert versions == ["2"] * (len(versions) - 1) + [new] and len(versions) > 5
    assert machine.version() == new

    old, *recent = sorted(machine.store.glob(".new-*"))
    os.utime(old, (0, 0))
    machine.install(machine.bundle("4"))
    assert sorted(machine.store.glob(".new-*")) == recent


def test_an_installer_that_is_stopped_leaves_nothing(machine):
    archive = machine.bundle("2", files={"bin/lockstep": b"#!/bin/sh\nkill -s TERM 0\n"})
    before = machine.state()
    assert machine.run(*machine.command(archive)).returncode == 128 + signal.SIGTERM
    assert machine.state() == before


def test_another_installer_may_run_at_any_step(machine):
    other = shlex.join(map(str, machine.command(machine.bundle("3"))))
    action = f"{other} </dev/null >&2 || kill -s KILL 0"
    versions = []
    for done in at_each_step(machine, action, machine.bundle("2")):
        assert done.returncode == 0, done.stderr
        assert (machine.store / "current" / "previous" / "MANIFEST").exists()
        versions.append(machine.version())
    assert versions == ["2"] * (len(versions) - 1) + ["3"]
    assert not list(machine.store.glob(".new-*"))
