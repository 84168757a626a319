"""`lockstep pull` against a mock hub. huggingface_hub is the oracle for the cache's layout."""

import fcntl
import json
import random
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from mock_hub import REPOSITORY, MockHub, blob_name

WEIGHTS = "model.safetensors"
FOLDER = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b'{"version": "1.0"}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"",
    WEIGHTS: random.Random(0).randbytes(100_000),
}
UNWANTED = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"]
UNWANTED += ["special_tokens_map.json", "chat_template.json"]
BLOB = blob_name(WEIGHTS, FOLDER[WEIGHTS])
SPLIT = [f"BF16/m 1.5B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUFS = [
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q8_0.gguf",
    "mmproj-BF16.gguf",
    "mmproj-F16.gguf",
    *SPLIT,
]


def named(names):
    return {name: name.encode() for name in names}


class User:
    """Runs `lockstep pull` with a home folder of its own."""

    def __init__(self, program, home, hub):
        self.program = program
        self.cache = home / ".cache" / "huggingface" / "hub"
        self.folder = self.cache / "models--Acme--Model"
        self.partial = self.folder / "blobs" / f"{BLOB}.incomplete"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}

    def start(self, name=REPOSITORY, **variables):
        return subprocess.Popen(
            [self.program, "pull", name],
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def pull(self, name=REPOSITORY, **variables):
        process = self.start(name, **variables)
        out, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        return Path(out.removesuffix("\n"))

    def failure(self, name=REPOSITORY, **variables):
        process = self.start(name, **variables)
        out, errors = process.communicate(timeout=60)
        assert process.returncode == 1
        assert out == ""
        return errors.splitlines()[-1]

    def leave_partial(self, content):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(content)


@pytest.fixture
def hub():
    hub = MockHub()
    hub.files = FOLDER | named(UNWANTED)
    yield hub
    hub.stop()


@pytest.fixture
def user(build, tmp_path, hub):
    return User(build / "lockstep", tmp_path, hub)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def store_ranges(hub):
    return [seen.range for seen in hub.seen if seen.host == "store"]


def test_huggingface_hub_sees_our_download(hub, user):
    folder = user.pull()
    assert contents(folder) == FOLDER
    for name, content in FOLDER.items():
        found = hf_hub_download(REPOSITORY, name, cache_dir=user.cache, local_files_only=True)
        assert Path(found) == folder / name
        assert (folder / name).readlink() == Path("../../blobs", blob_name(name, content))
    scan = scan_cache_dir(user.cache)
    assert scan.warnings == []
    [repository] = scan.repos
    assert repository.repo_id == REPOSITORY
    assert repository.refs["main"].commit_hash == hub.commit


def test_we_reuse_a_download_of_huggingface_hub(hub, user):
    script = f"import huggingface_hub as h; print(h.snapshot_download('{REPOSITORY}'))"
    environment = user.environment | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
    folder = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    hub.seen.clear()
    assert user.pull() == user.pull(HF_HUB_OFFLINE="1") == Path(folder.strip())
    assert hub.downloads() == []


def test_we_find_the_same_real_model_as_huggingface_hub(build, smollm):
    command = [build / "lockstep", "pull", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert Path(subprocess.check_output(command, text=True).strip()) == smollm


def test_a_new_commit_fetches_only_what_changed(hub, user):
    user.pull()
    hub.seen.clear()
    hub.commit = "2" * 40
    hub.files["config.json"] = b"[]"
    folder = user.pull()
    assert hub.downloads() == ["config.json"]
    assert contents(folder) == FOLDER | {"config.json": b"[]"}
    assert user.pull(HF_HUB_OFFLINE="1") == folder


def test_the_index_names_the_shards(hub, user):
    shards = ["a-1.safetensors", "a-2.safetensors"]
    index = json.dumps({"weight_map": dict(zip("xy", shards, strict=True))}).encode()
    wanted = {"config.json": b"{}", f"{WEIGHTS}.index.json": index} | named(shards)
    hub.files = wanted | named(UNWANTED)
    folder = user.pull()
    assert contents(folder) == wanted
    (folder / shards[1]).resolve().unlink()
    assert "no complete copy" in user.failure(HF_HUB_OFFLINE="1")
    assert contents(user.pull()) == wanted


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        (GGUFS, "", ["m-IQ4_XS.gguf"]),
        (GGUFS[1:], "", ["m-Q4_K_M.gguf"]),
        (GGUFS[3:], "", ["m.q8_0.gguf"]),
        (["only.gguf", "mmproj.gguf"], "", ["only.gguf"]),
        (GGUFS, ":q4_k_m", ["m-Q4_K_M.gguf"]),
        (GGUFS, ":ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        (["m-UD-IQ4_XS.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], "", ["m-Q8_0.gguf"]),
        (["mtp-m-Q4_K_M.gguf", "a/MTP-m-Q8_0.gguf", "m-Q8_0.gguf"], "", ["m-Q8_0.gguf"]),
        (["mtp-m/m-mtp-Q8_0.gguf"], "", ["mtp-m/m-mtp-Q8_0.gguf"]),
        (GGUFS, ":Q8_0", ["m.q8_0.gguf"]),
        (GGUFS, ":bf16", SPLIT),
        (GGUFS, ":m-q4_k_m.gguf", ["m-Q4_K_M.gguf"]),
        (["Q8_0/m.gguf", "Q6_K/m.gguf"], ":Q6_K", ["Q6_K/m.gguf"]),
        (["m_f16.gguf", "m_f16-00001-of-00001.gguf", "m_bf16.gguf"], ":F16", ["m_f16.gguf"]),
    ],
)
def test_the_quant_chooses_the_gguf(hub, user, files, suffix, expected):
    hub.files = named([*files, "config.json"])
    path = user.pull(REPOSITORY + suffix)
    assert hub.downloads() == expected
    assert path == user.folder / "snapshots" / hub.commit / expected[0]
    assert path.read_text() == expected[0]
    assert user.pull(REPOSITORY + suffix, HF_HUB_OFFLINE="1") == path


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (GGUFS, ":F16", "one of: BF16, IQ4_XS, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q4_K_XL"),
        (GGUFS, ":Q4_K", "has no Q4_K;"),
        (GGUFS, ":Q4_K_XL", "has no Q4_K_XL;"),
        (["m-UD-Q4_K_M.gguf"], "", "one of: UD-Q4_K_M"),
        (["m-Q2_K.gguf", "m-Q3_K.gguf"], "", "one of: Q2_K, Q3_K"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], ":Q8_0", "fits both a-Q8_0.gguf and b-Q8_0.gguf"),
        (SPLIT[:1], "", "no complete safetensors or GGUF model"),
        (UNWANTED, "", "no complete safetensors or GGUF model"),
        (FOLDER, ":Q8_0", "has no GGUF files"),
    ],
)
def test_a_model_that_is_not_there(hub, user, files, suffix, message):
    hub.files = named(files)
    assert message in user.failure(REPOSITORY + suffix)
    assert hub.downloads() == []


def test_letter_case_of_the_name_does_not_matter(user):
    folder = user.pull(REPOSITORY.lower())
    assert folder.is_relative_to(user.folder)
    assert user.pull(REPOSITORY.upper(), HF_HUB_OFFLINE="1") == folder


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        (["XDG_CACHE_HOME"], "XDG_CACHE_HOME/huggingface/hub"),
        (["XDG_CACHE_HOME", "HF_HOME"], "HF_HOME/hub"),
        (["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"], "HF_HUB_CACHE"),
    ],
)
def test_where_the_cache_is(user, tmp_path, variables, cache):
    folder = user.pull(**{name: f"~/{name}" for name in variables})
    assert folder.parents[2] == tmp_path / cache


def test_the_token_goes_to_the_hub_alone(hub, user):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfsaved\r\n")
    user.pull()
    sent = {(seen.host, seen.authorization) for seen in hub.seen}
    assert sent == {("hub", "Bearer saved"), ("store", None)}
    user.pull(HF_TOKEN="given")
    assert hub.seen[-1].authorization == "Bearer given"
    assert "token holds a space" in user.failure(HF_TOKEN="a\nb")


def test_a_later_pull_resumes(hub, user):
    hub.cuts = [30_000, 20_000, 0]
    assert f"cannot get {WEIGHTS}" in user.failure()
    assert user.partial.stat().st_size == 50_000
    assert "no complete copy" in user.failure(HF_HUB_OFFLINE="1")
    assert contents(user.pull()) == FOLDER
    assert store_ranges(hub) == [None, "bytes=30000-", "bytes=50000-", "bytes=50000-"]


@pytest.mark.parametrize(
    ("partial", "ranges"),
    [(FOLDER[WEIGHTS], []), (FOLDER[WEIGHTS] + b"x", [None]), (b"stale", ["bytes=5-"])],
    ids=["whole", "too long", "range ignored"],
)
def test_an_odd_resume(hub, user, partial, ranges):
    hub.honours_ranges = False
    user.leave_partial(partial)
    assert contents(user.pull()) == FOLDER
    assert store_ranges(hub) == ranges


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
@pytest.mark.parametrize(("extra", "message"), [(b"", "checksum"), (b"x", "is longer")])
def test_a_corrupt_download_is_discarded(hub, user, name, extra, message):
    hub.served[name] = FOLDER[name][::-1] + extra
    failure = user.failure()
    assert name in failure
    assert message in failure
    assert "discarded" in failure
    assert list(user.folder.glob(f"blobs/{blob_name(name, FOLDER[name])}*")) == []
    hub.served.clear()
    assert contents(user.pull()) == FOLDER


def test_a_corrupt_partial_file_is_discarded(user):
    user.leave_partial(b"stale")
    assert "checksum" in user.failure()
    assert contents(user.pull()) == FOLDER


def test_a_short_file_is_not_asked_for_forever(hub, user):
    hub.served[WEIGHTS] = FOLDER[WEIGHTS][:10]
    assert "only a part" in user.failure()


def test_a_pull_waits_for_the_lock_of_another(hub, user):
    lock = user.cache / ".locks" / user.folder.name / f"{BLOB}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = user.start()
        assert any("waiting for another download" in line for line in process.stderr)
        (user.folder / "blobs" / BLOB).write_bytes(FOLDER[WEIGHTS])
    out, _ = process.communicate(timeout=60)
    assert contents(Path(out.strip())) == FOLDER
    assert WEIGHTS not in hub.downloads()


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "set HF_TOKEN"), (403, "accept its terms"), (404, "is not on"), (503, "cannot get")],
)
def test_a_refusal_is_explained_and_a_cached_copy_serves(hub, user, status, message):
    hub.status = status
    failure = user.failure()
    assert all(part in failure for part in (message, f"HTTP {status}", REPOSITORY))
    hub.status = None
    folder = user.pull()
    hub.status = status
    assert user.pull() == folder


def test_without_a_network(hub, user):
    hub.files = named(GGUFS)
    old = user.pull(f"{REPOSITORY}:Q8_0")
    hub.commit = "2" * 40
    new = user.pull()
    hub.seen.clear()
    assert user.pull(HF_HUB_OFFLINE="true") == new
    assert "HF_HUB_OFFLINE" in user.failure(f"{REPOSITORY}:BF16", HF_HUB_OFFLINE="On")
    assert hub.seen == []
    hub.stop()
    assert user.pull(f"{REPOSITORY}:Q8_0") == old
    assert f"cannot get {REPOSITORY} from {hub.url}" in user.failure(f"{REPOSITORY}:BF16")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "../../../../m.gguf"}, "not valid"),
        ({"path": "a/./m.gguf"}, "not valid"),
        ({"path": "m\x1b[2J.gguf"}, "not valid"),
        ({"lfs": {"oid": "../" * 21 + "x", "size": 1}}, "not valid"),
        ({"lfs": {"oid": "*" * 64, "size": 1}}, "is gated"),
        ({"lfs": {"oid": "0" * 64}}, "not a list of files"),
        ({"lfs": {"oid": "0" * 64, "size": 2**62}}, "disk is too full"),
    ],
)
def test_a_bad_entry_in_the_listing(hub, user, entry, message):
    hub.files = named(["m.gguf"])
    hub.listed["m.gguf"] = entry
    assert message in user.failure()
    assert hub.downloads() == []


def test_no_name_from_the_hub_leads_out_of_the_cache(hub, user, tmp_path):
    outside = tmp_path / "outside.gguf"
    index = json.dumps({"weight_map": {"x": str(outside)}}).encode()
    hub.files = {"config.json": b"{}", f"{WEIGHTS}.index.json": index}
    assert "which its index names" in user.failure()
    hub.files = named([str(outside)])
    assert "not valid" in user.failure()
    hub.commit = "../" * 13 + "x"
    assert "commit" in user.failure()
    assert [path.name for path in tmp_path.iterdir()] == [".cache"]


@pytest.mark.parametrize(
    "body", [b"<html>Log in</html>", b"[" * 100_000 + b"]" * 100_000], ids=["page", "deep"]
)
def test_an_answer_that_is_no_listing(hub, user, body):
    hub.api_body = body
    assert "not a list of files" in user.failure()


def test_https_trusts_a_private_authority_only_when_it_is_named(build, tmp_path, request):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext"
    make += " subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = MockHub(tls)
    request.addfinalizer(hub.stop)
    hub.files = FOLDER
    user = User(build / "lockstep", tmp_path, hub)
    assert "certificate" in user.failure()
    assert "SSL_CERT_FILE" in user.failure(SSL_CERT_FILE=str(tmp_path / "absent"))
    assert contents(user.pull(SSL_CERT_FILE=str(certificate))) == FOLDER


def test_a_cache_that_cannot_be_written(user, tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in user.failure(HF_HOME=str(tmp_path / "file"))


def test_a_drafter_comes_by_name_without_a_tokenizer(hub, user, pocket):
    def drafter(*flags):
        model = pocket / "pocket-IQ4_XS.gguf"
        command = [user.program, "info", model, "--context=64", "--json", "--draft", REPOSITORY]
        return subprocess.run([*command, *flags], env=user.environment, capture_output=True)

    hub.files = contents(pocket / "dflash2")
    assert "tokenizer.json" not in hub.files
    assert json.loads(drafter().stdout)["drafter"]["name"] == "DFlash2"

    # These are not models, so only the download is of interest.
    hub.files = named(["d-BF16.gguf", "d-Q4_K_M.gguf", "d-Q8_0.gguf"])
    for quant, file in ("q8_0", "d-Q8_0"), ("none", "d-BF16"), ("iq4_xs", "d-Q4_K_M"):
        drafter("--draft-quant", quant)
        assert hub.downloads()[-1] == f"{file}.gguf"
