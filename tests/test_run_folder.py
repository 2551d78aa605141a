"""No accepted update is lost, and no uncertified weights are adopted, whatever befalls a run folder."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import test_cli
from test_cli import OWN_ENV, PAPER, assert_same_records, contents, saved

from safepg_gym import SafeAdaptivePG, files
from safepg_gym.certify.ledger import Ledger
from safepg_gym.cli import folder, journal, migration
from safepg_gym.cli.folder import RunFolder
from safepg_gym.cli.recipe import Recipe

safepg, _in_scratch_folder = test_cli.safepg, test_cli._in_scratch_folder
BETTING = "LQG1D-v0 --seed 0 --episodes 5000"
OLD_RUN = Path(__file__).parent / "fixtures/format_1/killed_run"


def opened(name="run"):
    return RunFolder.open(Path(name)).history()


def copy_visible(source, target):
    """As ``cp source/* target`` does. Of a run in training, the copy is what a kill would leave."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*"))
    return Path(target)


@pytest.fixture
def kills(safepg, monkeypatch):
    """Train with no save but the first and last, and copy the folder after each event."""

    def train(command, **expected):
        record, copies = Ledger.record, []

        def record_and_copy(ledger, kind, /, **details):
            record(ledger, kind, **details)
            if ledger.listeners:
                copies.append((copy_visible("whole", f"kill_{len(copies)}"), ledger.events.copy()))

        with monkeypatch.context() as patch:
            patch.setattr(Ledger, "record", record_and_copy)
            patch.setattr(folder, "monotonic", itertools.count(0, -1).__next__)
            safepg(f"train {command}", *["--out", "whole"] * ("--resume" not in command), **expected)
        return copies

    return train


@pytest.fixture
def killed(kills):
    """The folder "run", killed after two updates that its model.zip lacks. Gives the earlier copies."""
    copies = [path for path, events in kills(BETTING) if sum(each.kind == "accepted" for each in events) <= 2]
    copies.pop().rename("run")
    assert (len(saved().history), len(opened().history)) == (0, 2)
    return copies


@pytest.mark.parametrize("command", [BETTING, f"{PAPER} --episodes 1500"])
def test_a_copy_of_a_killed_run_has_every_event_and_pays_for_the_test_under_way(kills, command):
    copies = kills(command)
    assert saved("whole").history
    for path, events in copies:
        model = opened(path)
        np.testing.assert_equal(model.ledger.events[: len(events)], events)
        assert [each.kind for each in model.ledger.events[len(events) :]] == ["abandoned"] * (
            command == BETTING
        )
        np.testing.assert_array_equal(model.theta, model.history[-1].theta if model.history else 0)
    assert opened("whole").abandoned == saved("whole").abandoned


def test_each_kill_is_paid_for_once(safepg, kills):
    kills(BETTING)
    shutil.rmtree("whole")
    Path("kill_0").rename("whole")
    for number in range(1, 4):
        for path in Path().glob("kill_*"):
            shutil.rmtree(path)
        path, _ = kills(f"--resume whole --episodes 1 --delta 0.0{number}")[0]
        shutil.rmtree("whole")
        path.rename("whole")
    safepg("train --resume whole --steps 0")
    assert len(saved("whole").abandoned) == len(opened("whole").abandoned) == 4
    assert saved("whole").guarantee.delta == 0.05


def test_a_kill_at_any_write_of_a_resume_leaves_a_folder_that_opens(safepg, killed, monkeypatch):
    write_at, replace, copies = journal.write_at, Path.replace, []

    def then_copy(write):
        return lambda *arguments: (write(*arguments), copies.append(copy_visible("run", f"at_{len(copies)}")))

    expected = opened().history
    monkeypatch.setattr(journal, "write_at", then_copy(write_at))
    monkeypatch.setattr(Path, "replace", then_copy(replace))
    safepg("train --resume run --steps 0")
    assert len(copies) > 10
    for path in copies:
        assert_same_records(opened(path).history, expected)
        assert opened(path).abandoned


def test_episodes_from_before_a_kill_are_not_met_again(kills):
    path, _ = kills("LQG1D-v0 --method fixed --set meta_optimizer_kwargs.step_size=1e-12 --episodes 200")[-1]
    model = RunFolder.open(path).load(gym.make("LQG1D-v0")).learn(total_episodes=200)
    returns = [record.mean_return for record in model.history]
    assert len(returns) == 4
    assert np.diff(np.sort(returns)).min() > 1e-8


def rounded(lines, digits=15):
    def cell(text):
        return f"{float(text):.{digits}g}" if "." in text else text

    return [",".join(map(cell, line.split(","))) for line in lines]


CSV_EDITS = {
    "rounded": lambda lines: [*rounded(lines), ""],
    "last row rounded": lambda lines: [*lines[:-1], *rounded(lines[-1:], 9), ""],
    "sorted": lambda lines: [lines[0], *lines[:0:-1], ""],
    "last rows swapped": lambda lines: [*lines[:-2], lines[-1], lines[-2], ""],
    "a row deleted": lambda lines: [*lines[:-2], lines[-1], ""],
    "a row repeated": lambda lines: [*lines, lines[-1], ""],
    "a weight changed": lambda lines: [*lines[:-1], lines[-1].replace(",0.0,", ",0.5,"), ""],
    "no last newline": lambda lines: lines,
    "semicolons": lambda lines: [*(line.replace(",", ";") for line in lines), ""],
    "header alone": lambda lines: [lines[0], ""],
    "emptied": lambda lines: [],
}


def edit_csv(edit, name="run"):
    path = Path(name, "history.csv")
    path.write_text("\n".join(edit(path.read_text().splitlines())))


def test_the_csv_is_only_a_report(safepg, killed):
    expected = opened().history
    for name, edit in CSV_EDITS.items():
        edit_csv(edit, copy_visible("run", name))
        safepg("train --steps 0 --resume", name)
        assert_same_records(saved(name).history, expected)
        assert contents(name)["history.csv"].startswith(contents()["history.csv"])
    Path("run/history.csv").unlink()
    safepg("train --resume run")
    assert_same_records(saved().history[:2], expected)


@pytest.mark.parametrize("name", ["run.journal", "run.head"])
def test_a_flipped_byte_or_a_truncation_is_an_error(killed, name):
    model, path = saved(), Path("run", name)
    whole = path.read_bytes()
    for place in [*range(0, len(whole), 7), len(whole) - 1]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=rf"{name} is damaged.*Restore"):
                journal.Journal(Path("run")).read(model.journal_token, model.ledger.events)


def test_a_missing_foreign_or_stale_file_is_an_error_that_changes_nothing(safepg, killed):
    safepg("train LQG1D-v0 --seed 1 --episodes 500 --out other")
    cases = [("run", [name], None) for name in ("run.journal", "run.head", "model.zip")]
    for names in (["run.journal"], ["run.head"], ["run.journal", "run.head"], ["model.zip"]):
        cases += [("run", names, "other"), ("whole", names, "other"), ("whole", names, "run")]
    cases += [("run", ["run.journal"], killed[-1]), ("run", ["model.zip"], OLD_RUN)]
    for number, (base, names, source) in enumerate(cases):
        path = copy_visible(base, f"case_{number}")
        for name in names:
            shutil.copy(Path(source, name), path) if source else (path / name).unlink()
        before = contents(path)
        for command in ("train --steps 9 --resume", "evaluate", "plot"):
            safepg(f"{command} {path}", fails="model.zip")
        assert contents(path) == before


def test_a_journal_behind_a_model_of_the_same_sitting_is_an_error(safepg, killed):
    opened().save("run/model.zip")
    for name in ("run.journal", "run.head"):
        shutil.copy(killed[0] / name, "run")
    safepg("train --resume run", fails="out of date")


def test_a_torn_last_line_or_a_lagging_head_is_not_damage(safepg, killed):
    expected = opened().history
    shutil.copy(killed[0] / "run.head", "run")
    with Path("run/run.journal").open("ab") as file:
        file.write(b'0badf00d ["accepted", 9999, {"theta": ' + b"1" * 5_000)
    safepg("train --resume run")
    assert_same_records(opened().history[:2], expected)


def test_a_newer_format_asks_for_an_upgrade(safepg, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_FORMAT_VERSION", 3)
        safepg("train LQG1D-v0 --steps 0 --out run")
    safepg("evaluate run", fails="Upgrade safepg_gym")


def test_a_finished_run_may_learn_more_in_python(safepg):
    safepg("train LQG1D-v0 --method fixed --episodes 200 --out run")
    model = SafeAdaptivePG.load("run/model.zip", gym.make("LQG1D-v0"))
    model.learn(total_episodes=200, reset_num_timesteps=False).save("run/model.zip")
    safepg("train --resume run --episodes 100")
    assert len(opened().history) == 5
    assert_same_records(opened().history[:4], model.history)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize(("limit", "name"), [(2_000, "model.zip"), (200_000, "run.journal")])
def test_a_full_disk_names_the_file_and_loses_no_update(safepg, monkeypatch, limit, name):
    import resource

    record, recorded, usual = Ledger.record, [], resource.getrlimit(resource.RLIMIT_FSIZE)

    def record_with_little_room(ledger, kind, /, **details):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        record(ledger, kind, **details)
        recorded.extend([details["theta"]] if kind == "accepted" else [])

    command = "train LQG1D-v0 --method fixed --set meta_optimizer_kwargs.batch_size=2 --episodes 2000"
    safepg("train LQG1D-v0 --method fixed --episodes 100")  # compiles while there is room
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", record_with_little_room)
        try:
            safepg(f"{command} --out run", fails=f"{Path('run', name)}: {os.strerror(errno.EFBIG)}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert recorded
    np.testing.assert_equal([each.theta for each in opened().history], recorded)
    safepg("train --resume run")
    assert len(saved().history) == 1_000
    np.testing.assert_equal([each.theta for each in saved().history[: len(recorded)]], recorded)


def test_a_failed_write_names_the_file_and_keeps_the_old_one():
    def fill_the_disk(path):
        with files.replacing(path) as draft:
            draft.write_text("ne")
            raise OSError(errno.ENOSPC, "No space left")

    Path("model.zip").write_text("old")
    with pytest.raises(OSError, match=r"No space left: 'model\.zip'"):
        fill_the_disk(Path("model.zip"))
    assert contents(".") == {"model.zip": b"old"}


def test_a_refuted_range_is_remembered_after_an_error_and_after_a_kill(safepg, kills):
    spiking = OWN_ENV.replace(
        'raise RuntimeError("the pump\\nbroke")', "return np.zeros(1), -99, True, False, {}"
    )
    Path("spiking.py").write_text(spiking.replace("Tank-v0", "Spiking-v0"))
    command = "spiking:Spiking-v0 --assume-independent --episodes 5000 --set env_kwargs.breaks_at=30 --seed 0"
    copies = kills(command, fails="-99 lies outside")
    refuted = [path for path, _ in copies if opened(path).ledger.of("refuted")]
    assert refuted
    for path in ("whole", *refuted):
        safepg(f"train --resume {path} --episodes 5", fails="seen earlier")
        safepg(f"train --resume {path} --episodes 5 --reward-range -50 0", fails="seen earlier")
        safepg(f"train --resume {path} --episodes 5 --reward-range -99 0")


@pytest.mark.parametrize("copy", [shutil.copytree, copy_visible])
def test_a_killed_format_1_run_opens_whole_and_is_migrated_once(safepg, copy):
    copy(OLD_RUN, "run")
    before = contents()
    assert len(saved().history) < 3
    assert "after 3 updates" in safepg("evaluate run --episodes 2")
    safepg("plot run")
    assert contents() == before
    safepg("train --resume run --steps 0")
    assert saved().theta.tolist() == [[-0.5855291392567228, 0.0]]
    assert (saved().abandoned, saved().num_timesteps) == ([2159], 43180)
    assert contents()["history.csv"].splitlines()[:4] == before["history.csv"].splitlines()
    edit_csv(CSV_EDITS["emptied"])
    safepg("train --resume run --episodes 500")
    assert [record.episodes for record in opened().history[:3]] == [143, 437, 2159]
    assert opened().num_episodes == 2659


@pytest.mark.parametrize("edit", CSV_EDITS)
def test_an_edited_format_1_csv_is_refused_by_name(safepg, edit):
    edit_csv(CSV_EDITS[edit], copy_visible(OLD_RUN, "run"))
    before = contents()
    safepg("train --resume run", fails="history.csv may be the only record")
    assert contents() == before
    Path("run/history.csv").rename("run/history.discarded.csv")
    assert_same_records(opened().history, saved().history)
    assert len(opened().abandoned) == 1


def test_a_format_1_csv_may_have_a_bom_other_line_ends_and_a_torn_row():
    path = copy_visible(OLD_RUN, "run") / "history.csv"
    path.write_text(f"{path.read_text()}accepted,3000,60", encoding="utf-8-sig")
    assert len(opened().history) == 3


def test_a_finished_format_1_run_needs_no_csv_and_pays_nothing(safepg):
    Path("run").mkdir()
    shutil.copy(OLD_RUN.parent / "softmax.zip", "run/model.zip")
    model = saved()
    Path("run/settings.yml").write_text(f"CartPole-v1:\n  n_episodes: {model.num_episodes}\n")
    assert opened().abandoned == model.abandoned
    safepg("train --resume run --episodes 10")
    assert_same_records(opened().history[: len(model.history)], model.history)
    assert opened().num_episodes >= model.num_episodes + 10


@pytest.mark.parametrize("update", ["coordinate", "gradient"])
@pytest.mark.parametrize("method", ["fixed", "bernstein --set meta_optimizer_kwargs.empirical_range=true"])
def test_the_true_rows_of_the_papers_methods_pass_as_unedited(safepg, method, update):
    command = f"train LQG1D-v0 --seed 0 --delta 0.95 --method {method} --update {update} --episodes 4000"
    safepg(f"{command} --out run", *["--set", "policy_kwargs.bias=true"] * (method == "fixed"))
    start = Recipe(*RunFolder.open(Path("run")).settings()).make_model()
    events, _ = migration.unsaved_events(Path("run/history.csv"), start, {})
    assert events
    assert_same_records([each.details.values() for each in events], saved().history)
