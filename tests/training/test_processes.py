"""Real processes and real signals, on loopback."""

import json
import os
import pty
import resource
import signal
import socket

import jax
import pytest

import t2t_jax
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.store.checkpoints import saved_steps
from tests.bucket import serve_bucket
from tests.support import (
    TINY,
    assert_close,
    assert_same_run,
    finish,
    logged,
    spawn,
    tiny_command,
    tiny_config,
    wait_for_line,
    wait_until,
    weights,
    write_corpus,
)
from tests.training.accidents import Killed, at_step

pytestmark = pytest.mark.slow
# Without dropout, whose masks depend on the layout, any number of devices must give the same losses.
RUN = (
    "train.steps=90",
    "train.checkpoint_every=30",
    "train.eval_every=45",
    "model.dropout=0",
    "train.learning_rate=0.001",
)


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("seven"), 7, "valid")


@pytest.fixture(scope="module")
def unscored(corpus):
    """`command` without validation and test sets, whose programs take each process seconds to compile."""
    return lambda workdir, *more: tiny_command(corpus, workdir, *RUN, *more)


@pytest.fixture(scope="module")
def command(unscored, seven):
    return lambda workdir, *more: [*unscored(workdir, *more), "--valid", *seven, "--test", *seven]


@pytest.fixture(scope="module")
def config(corpus, seven):
    """What `command` asks for."""
    return lambda *more: tiny_config(corpus, *RUN, *more).replace({"data.valid": seven, "data.test": seven})


@pytest.fixture(scope="module")
def undisturbed(config, tmp_path_factory):
    t2t_jax.train(config(), folder := tmp_path_factory.mktemp("undisturbed"))
    return folder


def spawn_alike(*args, **options):
    """On as many devices as this process has, so that the two compute the same bits."""
    return spawn(*args, devices=jax.device_count(), **options)


def host_flags(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [("--coordinator", address, "--num-processes", count, "--process-id", i) for i in range(count)]


def hosts(*commands, **options):
    return [spawn(*args, *flags, **options) for args, flags in zip(commands, host_flags(len(commands)), strict=True)]


def assert_like(workdir, undisturbed):
    assert logged(workdir, "target_tokens") == logged(undisturbed, "target_tokens")
    assert_close(logged(workdir), logged(undisturbed), atol=2e-3)
    assert_close(weights(workdir), weights(undisturbed), atol=2e-3)


def test_signals_in_a_step_and_in_validation_save_and_the_same_command_goes_on(command, undisturbed, tmp_path, cli):
    for number, line, steps in (
        (signal.SIGTERM, "step 5/", range(5, 45)),
        (signal.SIGINT, "step 45: validating", [45]),
        (signal.SIGINT, "step 62/", range(62, 90)),
        (signal.SIGTERM, "step 90: validating", [90]),
    ):
        wait_for_line(process := spawn_alike(*command(tmp_path)), line)
        process.send_signal(number)
        assert "the same command goes on" in finish(process, 128 + number)[1]
        assert saved_steps(tmp_path / "checkpoints")[-1] in steps
    cli(*command(tmp_path))
    assert_same_run(tmp_path, undisturbed)
    assert logged(tmp_path, "valid_loss") == logged(undisturbed, "valid_loss")


def test_a_second_run_is_refused_and_sigkill_during_a_save_leaves_the_last_whole_checkpoint(
    unscored, undisturbed, tmp_path, cli
):
    wait_for_line(process := spawn_alike(*unscored(tmp_path)), "step 1/")
    process.send_signal(signal.SIGSTOP)
    assert "another run is using" in cli(*unscored(tmp_path), status=2).err
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: any((tmp_path / "checkpoints").glob("60.*")), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert "resuming from step 30" in cli(*unscored(tmp_path)).err
    assert_same_run(tmp_path, undisturbed)


def test_a_background_save_that_cannot_write_fails_the_run(unscored, undisturbed, tmp_path, cli):
    """A limit on file size stands in for a full disk: the log fits under it, and the weights do not."""
    wait_for_line(process := spawn_alike(*unscored(tmp_path, "train.log_every=15")), "step 30/")
    wait_until(lambda: (tmp_path / "checkpoints" / "30").exists(), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
    assert "a checkpoint could not be saved" in finish(process, 2)[1]
    assert saved_steps(tmp_path / "checkpoints") == [30] and not (tmp_path / "results.json").exists()
    cli(*unscored(tmp_path))
    assert_close(weights(tmp_path), weights(undisturbed), atol=0)


@pytest.mark.parametrize(("devices", "more"), [(3, "train.micro_batch_tokens=128"), (8, "train.shard_optimizer=true")])
def test_one_token_budget_gives_the_same_updates_on_any_number_of_devices(
    unscored, undisturbed, tmp_path, devices, more
):
    finish(spawn(*unscored(tmp_path, more), devices=devices))
    assert json.loads((tmp_path / "results.json").read_text())["devices"] == devices
    assert_like(tmp_path, undisturbed)


def test_two_hosts_save_together_one_resumes_and_two_finish(command, undisturbed, tmp_path):
    args = command(tmp_path, "train.shard_optimizer=true")
    first, second = hosts(args, args)
    wait_for_line(second, "step 3/")
    second.terminate()
    assert "learning the vocabulary" in finish(first, 143)[1]
    finish(second, 143)
    (step,) = saved_steps(tmp_path / "checkpoints")
    assert step == max(logged(tmp_path))

    wait_for_line(alone := spawn(*args), "step 33/")
    alone.terminate()
    finish(alone, 143)

    outputs = [finish(process)[0] for process in hosts(args, args, devices=2)]
    assert "BLEU" in outputs[0] and "BLEU" not in outputs[1]
    assert_like(tmp_path, undisturbed)
    assert_close(logged(tmp_path, "valid_loss"), logged(undisturbed, "valid_loss"), atol=2e-3)
    assert (tmp_path / "outputs" / "test.hyp").read_text() == (undisturbed / "outputs" / "test.hyp").read_text()


def test_two_passes_in_both_directions_on_two_hosts_equal_those_on_one(unscored, tmp_path, cli):
    # Like dropout's masks, the cuts depend on the layout.
    options = "train.objective=simcut", "train.cut_rate=0.0", "train.steps=20", "train.both_directions_steps=10"
    cli(*unscored(tmp_path / "one", *options))
    args = unscored(tmp_path / "two", *options, "train.shard_optimizer=true", "train.micro_batch_tokens=128")
    for process in hosts(args, args):
        finish(process)
    assert_like(tmp_path / "two", tmp_path / "one")


def test_float16_on_two_hosts_keeps_one_scale_and_resumes_on_one(unscored, undisturbed, tmp_path, cli):
    args = unscored(tmp_path, "model.dtype=float16", "train.shard_optimizer=true", "train.micro_batch_tokens=128")
    for process in hosts(*[[*args, "--set=train.steps=30"]] * 2):
        finish(process)
    assert "resuming from step 30" in cli(*args).err
    assert logged(tmp_path, "loss_scale") == dict.fromkeys(range(1, 91), 16)
    assert_close(logged(tmp_path), logged(undisturbed), atol=1e-2)


def test_two_slurm_tasks_find_each_other_and_on_7_pairs_make_one_vocabulary_and_count_7(seven, tmp_path):
    port = int(host_flags(1)[0][1].rpartition(":")[2])
    job = {
        "SLURM_JOB_ID": str(port),
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
    }
    args = [*tiny_command(seven, tmp_path / "run"), "--valid", *seven, "--test", *seven]
    tasks = [spawn(*args, env=job | {"SLURM_PROCID": i, "SLURM_LOCALID": i}) for i in "01"]
    logs = [finish(task)[1] for task in tasks]
    assert all("2 × cpu on 2 host(s)" in log for log in logs)
    assert ["learning the vocabulary" in log for log in logs] == [True, False]
    assert logged(tmp_path / "run", "valid_lines") == {10: 7}
    assert json.loads((tmp_path / "run" / "results.json").read_text())["test"]["lines"] == 7


@pytest.mark.parametrize("present", [0, 1])
def test_a_host_whose_fellow_never_starts_says_what_it_waits_for_and_gives_up(command, tmp_path, present):
    log = finish(spawn(*command(tmp_path), *host_flags(2)[present], "--startup-timeout", 2), 2)[1]
    assert "waiting for all 2 processes to join at 127.0.0.1" in log and "gave up after 2 s" in log


def test_hosts_with_unshared_folders_are_refused_at_start_up(command, tmp_path):
    for process in hosts(command(tmp_path / "a"), command(tmp_path / "b")):
        assert "host 1 does not see what host 0 writes" in finish(process, 2)[1]
    assert not (tmp_path / "a" / "data").exists()


def test_an_error_in_the_data_reaches_every_host(tmp_path):
    args = tiny_command([tmp_path / "absent.tsv"], tmp_path / "run")
    for process in hosts(args, args):
        assert "absent.tsv" in finish(process, 2)[1]


def test_joining_other_hosts_leaves_sigterm_to_the_command(tmp_path):
    os.mkfifo(pipe := tmp_path / "pairs.tsv")
    process = spawn(*tiny_command([pipe], tmp_path / "run"), *host_flags(1)[0])
    with pipe.open("w"):  # opens once the data step reads it
        process.terminate()
        finish(process, 143)


def test_a_run_in_a_bucket_resumes_on_a_fresh_machine(command, undisturbed, tmp_path):
    pytest.importorskip("tensorflow", reason="the test is of the bucket beside the wmt extra")
    args = command("gs://bucket/my run", "train.keep_checkpoints=3")
    with serve_bucket() as bucket:
        machines = [bucket | {"XDG_CACHE_HOME": str(tmp_path / name)} for name in "abc"]
        wait_for_line(process := spawn_alike(*args, env=machines[0]), "step 45: validating")
        process.terminate()
        finish(process, 143)
        wait_for_line(process := spawn_alike(*args, env=machines[1]), "resuming from step 45")
        process.kill()  # it leaves its lease behind
        finish(process, -signal.SIGKILL)
        assert "to see whether the run that locked" in finish(spawn_alike(*args, env=machines[2]))[1]
        fetch = (
            "import sys, t2t_jax; from t2t_jax.base import files; source, target = map(files.path, sys.argv[1:]);"
            "t2t_jax.load(source).save(target / 'model');"
            "assert [(source / f'checkpoints/{n}/optimizer').exists() for n in (30, 60, 90)] == [False, True, True];"
            "files.copy(source / 'metrics.jsonl', target / 'metrics.jsonl')"
        )
        finish(spawn("gs://bucket/my run", tmp_path / "fetched", program=("-c", fetch), env=bucket))
    assert_same_run(tmp_path / "fetched", undisturbed)


def test_a_live_lease_in_a_bucket_refuses_a_second_run():
    script = """
from t2t_jax import InputError
from t2t_jax.base import files
from t2t_jax.store import lock
lock.LEASE_SECONDS = 3
with lock.locked(files.path("gs://bucket/run")):
    try:
        with lock.locked(files.path("gs://bucket/run")):
            pass
    except InputError as error:
        print(error)
"""
    with serve_bucket() as bucket:
        assert "another run is using" in finish(spawn(program=("-c", script), env=bucket))[0]


def test_a_terminal_gets_a_progress_bar_in_place_of_log_lines(corpus, tmp_path):
    reader, terminal = pty.openpty()
    process, shown = (
        spawn(*tiny_command(corpus, tmp_path), stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"}),
        b"",
    )
    os.close(terminal)
    with os.fdopen(reader, "rb", buffering=0) as screen, pytest.raises(OSError):  # its end reads as an error
        while block := screen.read(4096):
            shown += block
    assert process.communicate() and process.returncode == 0
    assert "━".encode() in shown and b"tokens/s" in shown and b"step 1/10" not in shown
    assert t2t_jax.info(tmp_path)["config"]["train"]["steps"] == 10


@pytest.fixture(scope="module")
def practitioner(config, tmp_path_factory):
    """Settings with weights, selection and patience on, at a rate so high that they stop early; and their run."""
    folder = tmp_path_factory.mktemp("practitioner")
    reversed_pairs = [(source, " ".join(target.split()[::-1])) for source, target in demo_pairs("test")[:13]]
    table = json.dumps(write_corpus(folder, reversed_pairs, "extra"))
    settings = f"data.corpora=[{{files={table}, weight=30}}]", "train.select=valid_loss", "train.patience=3"
    settings += "train.steps=900", "train.eval_every=15", "train.checkpoint_every=40", "train.learning_rate=0.05"
    assert t2t_jax.train(config(*settings), folder / "run")["stopped_early"]
    return settings, folder / "run"


def test_with_weights_selection_and_patience_a_killed_run_ends_with_the_same_bits(command, practitioner, tmp_path, cli):
    settings, undisturbed = practitioner
    last = max(logged(undisturbed))
    for line in ("step 20/", f"step {last - 15}: valid loss", f"step {last}: validating"):
        wait_for_line(process := spawn_alike(*command(tmp_path, *settings)), line)
        process.kill()
        finish(process, -signal.SIGKILL)
    cli(*command(tmp_path, *settings))
    assert_same_run(tmp_path, undisturbed)
    assert logged(tmp_path, "valid_loss") == logged(undisturbed, "valid_loss")


def test_a_mixture_that_two_hosts_saved_under_brackets_goes_on_with_the_same_batch_on_one(
    command, config, practitioner, tmp_path, caplog
):
    settings, undisturbed = practitioner
    first, second = hosts(*[command(workdir := tmp_path / "[two]", *settings)] * 2)
    wait_for_line(second, "step 17/")
    second.terminate()
    for process in (first, second):
        finish(process, 143)
    with caplog.at_level("INFO", "t2t_jax"), pytest.raises(Killed):
        t2t_jax.train(config(*settings), workdir, callbacks=at_step(45, Killed()))
    assert "resuming from step" in caplog.text
    tokens, expected = (list(logged(run, "target_tokens").values())[:45] for run in (workdir, undisturbed))
    assert tokens == expected and len(tokens) == 45


def test_check_runs_on_two_hosts_with_a_shared_folder(tmp_path):
    args = (
        "check",
        "demo",
        *(f"--set={x}" for x in (*TINY, "train.shard_optimizer=true")),
        "--workdir",
        tmp_path,
        "--json",
    )
    first, second = (finish(process)[0] for process in hosts(args, args))
    assert json.loads(first)["ok"] and json.loads(first)["machine"]["hosts"] == 2 and "checks" not in second
