"""Tiers and saved sequences."""

import shutil
import socket
import subprocess

import kvcache
import numpy as np
import pytest
from engine import SHAPE, serve, step

PROMPT = list(range(100))


@pytest.fixture
def identity():
    return kvcache.ModelIdentity("a model")


@pytest.fixture
def remote_store():
    if "remote" not in kvcache.components():
        pytest.skip(kvcache.why_missing("remote"))
    if not shutil.which("valkey-server"):
        pytest.skip("there is no valkey-server")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    command = ["valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            yield kvcache.RemoteStore(f"valkey://127.0.0.1:{port}")
        finally:
            server.kill()


@pytest.fixture
def disk_store(tmp_path):
    return kvcache.DiskStore(tmp_path, 1 << 24)


@pytest.fixture
def host_store():
    return kvcache.HostStore(1 << 20)


@pytest.mark.parametrize("store", ["host_store", "disk_store", "remote_store"])
def test_an_evicted_prompt_comes_back_for_its_salt(store, request, identity):
    cache = kvcache.Cache(SHAPE, 8 * 16 * 256)
    tiers = kvcache.Tiers(cache, identity)
    tiers.add(request.getfixturevalue(store))
    first, expected = serve(cache, PROMPT, salt="a")
    cache.release(first.id)
    tiers.store(PROMPT, salt="a")
    tiers.wait()
    cache.release(serve(cache, [7] * 128)[0].id)
    assert cache.probe(PROMPT, salt="a") == 0

    for salt, loaded in (("b", 0), ("a", 96)):
        load = tiers.fetch(PROMPT, salt=salt)
        while not load.is_done():
            tiers.poll()
        assert load.loaded_tokens() == loaded
    assert np.array_equal(serve(cache, PROMPT, salt="a")[1], expected[96:])
    (totals,) = tiers.statistics()
    assert (totals.name + "_store", totals.stored_blocks, totals.loaded_blocks, totals.errors) == (store, 6, 6, 0)


def test_a_saved_sequence_goes_on_bit_for_bit(tmp_path, identity):
    cache, other = (kvcache.Cache(SHAPE, 1 << 20, storage="int4") for _ in range(2))
    id = serve(cache, PROMPT)[0].id
    saved = kvcache.save_sequence(cache, id, identity, salt="a")
    kvcache.save_sequence(cache, id, tmp_path / "chat", identity, salt="a")
    assert cache.reserve(id, 1)
    expected = step(cache, [5])
    for source in (saved, tmp_path / "chat", str(tmp_path / "chat")):
        assert other.reserve(kvcache.restore_sequence(other, source, identity, salt="a"), 1)
        assert np.array_equal(step(other, [5]), expected)
    for source, salt in ((saved, "b"), (saved[:-1], "a"), (tmp_path / "missing", "a")):
        with pytest.raises(kvcache.StoreError):
            kvcache.restore_sequence(other, source, identity, salt=salt)
