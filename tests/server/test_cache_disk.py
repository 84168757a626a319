"""The disk tier across restarts, gentle and not."""

import ctypes
import itertools
import os
import random
import select
import shutil
import signal
import time

import pytest
from cache_cases import ask, ids, scored
from wire import PATIENCE, Wire, complete

BODY = scored(ids(1, 200))
KILLS = 50


def stop_gently(server):
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0


def test_a_restart_hits_unless_the_bits_could_differ(start_server, uncached, pocket, tmp_path):
    model = shutil.copytree(pocket / "target", tmp_path / "model")

    def run(*flags, body=BODY):
        server = start_server("--cache-dir", tmp_path / "cache", *flags, model=model)
        reply = ask(server, body)
        stop_gently(server)
        return reply

    assert run()["cache"]["tier"] is None
    assert run("--kv", "f16")["cache"]["matched_tokens"] == 0
    assert run(body=BODY | {"cache_salt": "other"})["cache"]["matched_tokens"] == 0
    warm = run()
    assert (warm["cache"]["tier"], warm["cache"]["reused_tokens"]) == ("disk", 192)
    assert warm["choices"] == ask(uncached, BODY)["choices"]

    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-5_000_000, os.SEEK_END)
        weights.write(bytes(2))
    assert run()["cache"]["matched_tokens"] == 0


def test_sigterm_writes_all_that_was_waiting(start_server, tmp_path):
    flags = "--cache-dir", tmp_path / "cache", "--lanes", 16
    body = scored([ids(seed, 70) for seed in range(16)], max_tokens=1)
    server = start_server(*flags)
    ask(server, body)
    stop_gently(server)
    server = start_server(*flags)
    assert ask(server, body)["cache"]["reused_tokens"] == 16 * 64
    server.wait_for_metrics(**{'cache_hits_total{tier="disk"}': 16})
    on_disk = sum(file.stat().st_size for file in (tmp_path / "cache").glob("*/*"))
    assert server.metrics()['lockstep_cache_bytes{tier="disk"}'] == pytest.approx(on_disk, rel=0.02)


def watch_creations(folder):
    """A file that is readable whenever something has been made in the folder."""
    libc, in_create = ctypes.CDLL(None), 0x100
    watch = os.fdopen(libc.inotify_init1(os.O_CLOEXEC), "rb", buffering=0)
    assert libc.inotify_add_watch(watch.fileno(), bytes(folder), in_create) >= 0
    return watch


def kill_in_a_write(server, folder, skipped, bodies):
    """Sends the bodies in turn and lets some files pass. Gives what was sent, and the torn file.

    The process is stopped first, and killed only if it is then in the middle of a file.
    """
    with watch_creations(folder) as watch, Wire(server) as wire:
        sent = [next(bodies)]
        complete(wire, sent[-1])
        deadline = time.monotonic() + PATIENCE
        while len(sent) < 100 or time.monotonic() < deadline:
            ready, _, _ = select.select([watch, wire.socket], [], [], PATIENCE)
            if watch not in ready:
                assert wire.response().status == 200
                sent.append(next(bodies))
                complete(wire, sent[-1])
                continue
            if (skipped := skipped - 1) < 0:
                server.process.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
                if torn := next(folder.glob("*.partial"), None):
                    server.stop()
                    return sent, torn
                server.process.send_signal(signal.SIGCONT)
            watch.read(4096)
    pytest.fail("no write was caught")


def test_kills_during_writes_never_give_a_wrong_answer(start_server, uncached, tmp_path):
    chance = random.Random(1)
    prompts = [ids(seed, size) for seed, size in enumerate([66, 70, 130, 135, 195])]
    cold = [ask(uncached, scored(prompt))["choices"] for prompt in prompts]
    # A new salt makes new files, and the budget is soon full, so that others are being removed.
    bodies = (scored(chance.choice(prompts), cache_salt=str(n)) for n in itertools.count())
    flags = "--cache-dir", tmp_path / "cache", "--cache-disk", "12MiB"
    server = start_server(*flags)
    [folder] = (tmp_path / "cache").iterdir()
    whole, torn_kinds, hits = next(bodies), [], 0
    ask(server, whole)
    for skipped in chance.choices(range(4), k=KILLS):
        server.wait_until(lambda: any(folder.glob("*.state")) and not any(folder.glob("*.partial")))
        sent, torn = kill_in_a_write(server, folder, skipped, bodies)
        assert torn.exists()
        torn_kinds.append(torn.suffixes[0])

        server = start_server(*flags)
        assert not torn.exists()
        replies = [(body, ask(server, body)) for body in (whole, *sent[-2:])]
        for body, reply in replies:
            assert reply["choices"] == cold[prompts.index(body["prompt"])]
        hits += any(reply["cache"]["tier"] == "disk" for _, reply in replies)
        whole = sent[-1]
    print(f"{torn_kinds.count('.page')} kills tore a page, and the rest a state; {hits} starts hit")
    assert hits >= KILLS // 2
