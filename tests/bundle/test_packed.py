"""The program that has been built, packed by tools/pack.sh and installed as a user would."""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

PACK = Path(__file__).resolve().parents[2] / "tools" / "pack.sh"

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-query"), reason="dpkg has the licences")


def test_the_bundle_answers_from_a_clean_prefix_with_its_own_libraries(bare, build, pocket):
    downloads = bare.home / "my downloads"
    subprocess.run([PACK, build, downloads], check=True)
    (archive,) = downloads.glob("*.tar.gz")
    subprocess.run(["sha256sum", "--check", f"{archive}.sha256"], cwd=downloads, check=True)
    done = bare.run(
        "/bin/sh", downloads / "install.sh", archive, "--prefix", bare.prefix, "--device", "cpu"
    )
    assert done.returncode == 0, done.stderr

    ask = "run", pocket / "target", "Hello", "--device=cpu", "--seed=1", "--max-tokens=8", "--json"
    installed, built = (
        json.loads(bare.run(program, *ask).stdout)
        for program in (bare.program, build.resolve() / "lockstep")
    )
    assert installed["tokens"] == built["tokens"] != []

    folder = (bare.store / "current").resolve()
    manifest = (folder / "MANIFEST").read_text()
    assert f"\nversion {bare.version()}\n" in manifest
    cuda = "\nLOCKSTEP_CUDA:BOOL=ON" in (build / "CMakeCache.txt").read_text()
    assert ("\nkernels " in manifest) == cuda

    loaded = bare.run(bare.program, LD_TRACE_LOADED_OBJECTS="1").stdout
    paths = dict(re.findall(r"(\S+) => (.*) \(0x", loaded))
    own = {name for name, path in paths.items() if Path(path).resolve().is_relative_to(folder)}
    sources = dict(re.findall(r"^library (\S+) (\S+)", manifest, re.MULTILINE))
    assert own == set(sources)
    system = {name.split(".")[0] for name in paths.keys() - own}
    assert {"libc"} <= system <= {"libc", "libm", "libresolv", "libstdc++", "libgcc_s"}
    for source in sources.values():
        assert (folder / "share" / "doc" / "lockstep" / "licences" / source).stat().st_size > 0


def test_the_toolkit_is_found_behind_a_script_that_calls_its_compiler(bare, build):
    cache = (build / "CMakeCache.txt").read_text()
    if "\nLOCKSTEP_CUDA:BOOL=ON" not in cache:
        pytest.skip("built without CUDA")
    (line, nvcc), *_ = re.findall(r"^(CMAKE_CUDA_COMPILER:\w+=(.*))", cache, re.MULTILINE)
    bare.add_tool("nvcc", f'exec "{nvcc}" "$@"')
    wrapped = bare.home / "build"
    wrapped.mkdir()
    for name in "lockstep", "cmake_install.cmake":
        (wrapped / name).symlink_to(build.resolve() / name)
    (wrapped / "CMakeCache.txt").write_text(
        cache.replace(line, f"CMAKE_CUDA_COMPILER:FILEPATH={bare.tools / 'nvcc'}")
    )

    subprocess.run([PACK, wrapped, bare.home], check=True)
    (archive,) = bare.home.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        (terms,) = (entry for entry in tar if entry.name.endswith("/licences/cuda"))
        assert b"NVIDIA" in tar.extractfile(terms).read()
