"""What the command sets for its whole process, and how it ends."""

import os
import platform

import pytest

from t2t_jax.cli import commands, process
from t2t_jax.training import command as training_command
from tests.devices.ports import free_port
from tests.support import finish, spawn, tiny_command, write_corpus

KEPT_HEAP = {process.M_ARENA_MAX, process.M_TRIM_THRESHOLD, process.M_MMAP_MAX}


@pytest.fixture
def heap_options(monkeypatch):
    """The options of glibc's heap that have been set so far."""
    options = set()
    monkeypatch.setattr(process, "_mallopt", lambda option, value: options.add(option))
    return options


@pytest.mark.parametrize(("returned", "status"), [(None, 0), (0, 0), (1, 1)])
def test_a_command_may_return_its_exit_status(cli, monkeypatch, returned, status):
    monkeypatch.setattr(commands, "run_info", lambda args: returned)
    cli("info", "demo", status=status)


def test_prepare_leaves_the_heap_alone(cli, tmp_path, heap_options):
    cli("prepare", *tiny_command(write_corpus(tmp_path, 20), tmp_path / "run")[1:])
    assert heap_options == set()


def test_a_command_without_a_data_step_keeps_the_heap_from_the_start_and_an_arena_for_each_thread(cli, heap_options):
    cli("info", "demo")
    assert heap_options == KEPT_HEAP - {process.M_ARENA_MAX}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_freed_memory_is_kept_only_after_the_data_step(cli, tmp_path, monkeypatch, heap_options, command):
    seen = []
    prepare = training_command.prepare_corpus

    def watched_prepare(*args, **options):
        prepared = prepare(*args, **options)
        seen.append(set(heap_options))
        return prepared

    def stop_before_training(*args, **options):
        seen.append(set(heap_options))
        raise KeyboardInterrupt

    monkeypatch.setattr(training_command, "prepare_corpus", watched_prepare)
    monkeypatch.setattr("t2t_jax.training.loop.fit", stop_before_training)
    start = ["train", "demo"] if command == "train" else ["sweep", "table3", "--base", "table3_small"]
    corpus = write_corpus(tmp_path, 20)
    cli(*start, "--workdir", tmp_path / "run", "--train", *corpus, "--set=vocab.size=400", status=130)
    assert seen[0] == {process.M_ARENA_MAX} and seen[-1] == KEPT_HEAP


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="arenas are glibc's")
def test_no_thread_gets_an_arena_of_its_own_before_training():
    program = """
import ctypes, threading
from t2t_jax.cli import process
process.configure(needs_accelerator=True, prepares_data=True)
thread = threading.Thread(target=bytes, args=[10_000])
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""
    assert "".join(finish(spawn(program=("-c", program)))).count("Arena ") == 1


@pytest.mark.slow
def test_sigterm_in_the_data_step_ends_every_host_with_status_143(tmp_path):
    os.mkfifo(pipe := tmp_path / "pairs.tsv")
    args = [*tiny_command([pipe], tmp_path / "run"), "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2]
    hosts = [spawn(*args, "--process-id", number) for number in range(2)]
    with pipe.open("w"):  # opens once the data step reads it
        for host in hosts:
            host.terminate()
        for host in hosts:
            finish(host, 143)
