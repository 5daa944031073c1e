"""The compile cache's folder: its keys, its limit, and sharing it."""

import os
import subprocess
import sys

from anychip.compiler.caching import cache


def test_the_key_follows_the_releases(monkeypatch):
    before = cache.key("same")
    assert cache.key("same") == before != cache.key("other")
    monkeypatch.setattr(cache, "_releases", lambda: ["torch 9"])
    assert cache.key("same") != before


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 2500)
    for age, name in enumerate("ab"):
        cache.write(name, bytes(1000))
        os.utime(tmp_path / "cache/anychip/compiled" / name, (age, age))
    assert cache.read("a") == bytes(1000)
    cache.write("c", bytes(1000))
    assert [cache.read(name) is not None for name in "abc"] == [True, False, True]


def test_a_cache_that_cannot_be_written_costs_nothing(tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    cache.write("a", b"data")
    assert cache.read("a") is None


def test_two_processes_share_it():
    program = """import sys; from anychip.compiler.caching import cache
for n in range(150):
    cache.write("entry", sys.argv[1].encode() * 50_000)
    assert cache.read("entry") in (b"a" * 50_000, b"b" * 50_000)"""
    both = [subprocess.Popen([sys.executable, "-c", program, letter]) for letter in "ab"]
    assert [process.wait() for process in both] == [0, 0]
