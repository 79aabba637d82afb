import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import pathlib
import warnings

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.cli import main
from pallas_kernels.core.chip import CPU
from pallas_kernels.dispatch.choice import choose
from pallas_kernels.store import folders, lookup, results
from pallas_kernels.store.mode import Mode
from pallas_kernels.store.results import Choice
from pallas_kernels.tuner import program, sweep
from tests.support.stored import chosen, file_of, result
from tests.support.tunable import OURS, Blocks, problem

SAMPLES = pathlib.Path(__file__).parent / "samples"
pytestmark = pytest.mark.usefixtures("fake")


@pytest.mark.quick
def test_the_order_is_config_then_own_results_then_tables_then_nearby_then_the_model(monkeypatch):
    assert chosen(48) == (128, "cost model")
    folders.user().save([result(50, 32)])
    assert chosen(48) == (32, "a nearby shape (rows=50) in your tuning results")
    monkeypatch.setattr(folders, "shipped", lambda: [result(48, 16)])
    assert chosen(48) == (16, "the shipped tables")
    folders.user().save([result(48, 64)])
    assert chosen(48) == (64, "your tuning results")
    assert chosen(48, knobs=(("block", 32),)) == (32, "config")
    assert chosen(48, mode="off") == (128, "cost model")


def test_nearby_means_another_token_count_within_a_factor_of_two():
    folders.user().save([result(48, 64), result(100, 32), result(512, 64, device_kind="NVIDIA L4")])
    assert [chosen(rows)[0] for rows in (20, 30, 60, 65, 199, 201, 512)] == [128, 64, 64, 32, 32, 128, 128]
    assert chosen(48, width=5) == (128, "cost model")


def test_round_token_counts_are_nearby_too():
    folders.user().save([result(512, 64)])
    assert [chosen(rows)[0] for rows in (128, 256, 1024, 2048)] == [128, 64, 64, 128]


def test_each_token_count_of_attention_may_be_off_by_a_factor_of_two():
    def call(length, heads=2):
        return [jax.ShapeDtypeStruct((1, length, heads, 16), "float32")] * 3

    (tuned,) = program.requests(pk.flash_attention, *call(512))
    kernel, kind, sizes = tuned.kernels[0], tuned.chip.kind, tuned.problem.signature()
    best = Choice(kernel=kernel.name, version=kernel.version, config={}, microseconds=8)
    folders.user().save(
        [result(1, device_kind=kind, operation="attention", signature=sizes, bucket=sizes, choices=(best,))]
    )
    calls = [call(256), call(1024), call(1025), call(512, heads=4)]
    is_nearby = ["nearby" in pk.explain(pk.flash_attention, *each)[0].source for each in calls]
    assert is_nearby == [True, True, False, False]


def test_a_shipped_result_that_does_not_apply_gives_no_warning(monkeypatch, caplog):
    stale = [result(48, kernel="triton/Gone"), result(48, version=0), result(48, 0)]
    monkeypatch.setattr(folders, "shipped", lambda: stale)
    assert chosen(48) == (128, "cost model")
    assert not caplog.records


def test_a_librarys_shipped_win_holds_for_its_own_shape_alone(monkeypatch):
    monkeypatch.setattr(folders, "shipped", lambda: [result(48, 1, kernel="xla/Library")])
    chosen_kernels = [choose(problem(rows), CPU, mode=Mode("cached")).kernel for rows in (48, 50)]
    assert [kernel.is_library for kernel in chosen_kernels] == [True, False]


def test_shipped_results_serve_every_jax_but_spare_no_search(monkeypatch):
    old, current = result(48, 16, jax="0.1"), result(48, 32)
    monkeypatch.setattr(folders, "shipped", lambda: [old])
    assert chosen(48) == (16, "the shipped tables")
    assert lookup.exact_result(lookup.TuningRequest(problem(48), CPU, [OURS]), [old]) is None
    assert lookup.stored(lookup.TuningRequest(problem(50), CPU, [OURS]), [], reach="bucket") is None
    monkeypatch.setattr(folders, "shipped", lambda: [old, current])
    assert chosen(48) == (32, "the shipped tables")


def test_an_export_into_the_cache_is_refused(cache, capsys):
    folders.user().save([result(48), result(48, operation="other")])
    assert main(["cache", "export", str(cache / "cpu.json"), "--operation", "other"]) == 2
    assert "inside the cache" in capsys.readouterr().err
    assert len(folders.user().results()) == 2


def test_a_sweep_that_could_not_save_is_refused_before_it_starts(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["tune", "--cache-dir", str(tmp_path / "file")]) == 2
    assert "Cannot save results in" in capsys.readouterr().err


def test_a_sweep_is_refused_where_only_the_lock_can_be_written(monkeypatch, capsys):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(folders.tempfile, "TemporaryFile", refuse)
    assert main(["tune"]) == 2
    assert "(Permission denied)" in capsys.readouterr().err


def test_a_sweep_stops_when_it_can_no_longer_save(monkeypatch, capsys):
    def fill_up(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders, "write_atomically", fill_up)
    monkeypatch.setattr(sweep, "requests_of", lambda *_: [lookup.TuningRequest(problem(48), CPU, [OURS])])
    assert main(["tune", "--workers", "0"]) == 2
    out, err = capsys.readouterr()
    assert "any more" in err and "are kept" not in out


@pytest.mark.parametrize("held", [result(96), result(48, search="exhaustive")])
def test_an_export_overwrites_no_result_that_it_lacks(tmp_path, capsys, held):
    folders.user().save([result(48)])
    target = tmp_path / "export.json"
    target.write_text(file_of(held))
    assert main(["cache", "export", str(target)]) == 2
    assert "holds 1 result that would be lost" in capsys.readouterr().err
    assert folders.read(target) == [held]
    target.write_text(file_of(result(48, 16)))
    assert main(["cache", "export", str(target)]) == 0
    assert folders.read(target) == [result(48)]


def test_the_users_nearby_result_comes_before_a_nearer_shipped_one(monkeypatch):
    monkeypatch.setattr(folders, "shipped", lambda: [result(64, 16)])
    folders.user().save([result(50, 32)])
    assert chosen(63) == (32, "a nearby shape (rows=50) in your tuning results")


@pytest.mark.parametrize("queries, keys, other_queries", [(300, 200, 310), (300, 310, 320), (300, 300, 310)])
def test_a_result_serves_its_whole_bucket_whatever_the_sign_of_the_offset(queries, keys, other_queries):
    def request(queries):
        query, key = (jax.ShapeDtypeStruct((1, size, 2, 16), "float32") for size in (queries, keys))
        attend = functools.partial(pk.flash_attention, is_causal=True, query_offset=keys - queries)
        return program.requests(attend, query, key, key)[0]

    tuned = request(queries)
    kernel, sizes = tuned.kernels[0], tuned.problem.signature()
    best = Choice(kernel=kernel.name, version=kernel.version, config={}, microseconds=8)
    found = result(1, device_kind=tuned.chip.kind, operation="attention", signature=sizes, choices=(best,))
    found = dataclasses.replace(found, bucket=tuned.problem.bucketed().signature())
    assert lookup.stored(request(other_queries), [found], reach="bucket")


def test_an_empty_path_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["cache", "clear", "--cache-dir="])
    assert "--cache-dir: is empty" in capsys.readouterr().err


def test_a_cache_folder_may_start_with_a_tilde(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    folders.at(tmp_path / "kept").save([result(48)])
    assert main(["cache", "--cache-dir=~/kept"]) == 0
    assert "1 result in" in capsys.readouterr().out


def test_a_nearby_winner_that_is_illegal_here_gives_way_to_its_runner_up(caplog):
    folders.user().save([result(48, choices=result(48, 16).choices + result(48, 32).choices)])
    assert (chosen(64)[0], chosen(50)[0]) == (16, 32)
    assert not caplog.records


def test_a_nearby_winner_that_the_cost_model_ranks_low_here_is_not_used(monkeypatch):
    monkeypatch.setattr(type(OURS), "nearby_ranks", 3)
    folders.user().save([result(48, 32), result(480, 64)])
    assert (chosen(48)[0], chosen(50)[0], chosen(500)[0]) == (32, 128, 64)
    assert chosen(50)[1].startswith("the cost model, for the kernel that won at a nearby shape (rows=48)")


def test_a_nearby_result_that_confirmed_the_cost_model_defers_to_it():
    folders.user().save([result(48, 64, is_default=True)])
    assert (chosen(48)[0], chosen(50)[0]) == (64, 128)


def test_a_search_of_one_named_implementation_does_not_decide_open_calls():
    folders.user().save([result(48, 64, implementation="triton")])
    assert (chosen(48)[0], chosen(48, implementation="triton")[0]) == (128, 64)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("version-*.json")), ids=lambda path: path.stem)
def test_files_of_every_version_still_open(sample, cache):
    cache.mkdir()
    (cache / "dropped-in.json").write_bytes(sample.read_bytes())
    assert choose(problem(48), CPU, mode=Mode("cached")).config == Blocks(64, 4)


def test_the_current_version_has_a_sample():
    assert (SAMPLES / f"version-{results.VERSION}.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(cache, encoding):
    cache.mkdir()
    (cache / "cpu.json").write_bytes(
        results.encode([result(48).to_entry()]).replace("\n", "\r\n").encode(encoding)
    )
    assert chosen(48)[0] == 64


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "Expecting value"),
        (file_of(result(48)).encode()[:-20], "line 1 column"),
        (b"\xff\xfa\x80", "can't decode"),
        (b"[]", 'lacks "format"'),
        (file_of(result(48), version=99).encode(), "newer release"),
    ],
)
def test_an_unreadable_file_is_one_warning_and_a_miss_and_survives(cache, caplog, content, reason):
    cache.mkdir()
    (cache / "cpu.json").write_bytes(content)
    assert [chosen(48), chosen(48)] == [(128, "cost model")] * 2
    folders.user().save([result(48, 32)])
    assert chosen(48)[0] == 32
    assert folders.user().remove(lambda _: True) == 1
    assert (cache / "cpu.json").read_bytes() == content
    assert len(caplog.records) == 1
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("stale", "reason"),
    [
        (result(48, 0), "block=0 stages=2 is not a legal config"),
        (result(48, "64"), "is not a legal config"),
        (result(48, version=0), "version 0 of triton/Ours, now at 1"),
        (
            result(
                48,
                choices=result(48, kernel="triton/Gone").choices
                + result(48, 1, kernel="xla/Library").choices,
            ),
            "triton/Gone no longer takes",
        ),
        (result(48, choices=()), "at least one choice"),
        (result(48, signature=[]), "signature=[]"),
    ],
)
def test_stale_entries_are_skipped_one_by_one_and_kept(cache, caplog, stale, reason):
    cache.mkdir()
    (cache / "cpu.json").write_text(file_of(stale, result(512)))
    assert [chosen(48)[0], chosen(48)[0], chosen(512)[0]] == [128, 128, 64]
    folders.user().save([result(2048)])
    assert chosen(2048)[0] == 64
    assert json.loads((cache / "cpu.json").read_text())["results"][0] == json.loads(
        json.dumps(stale.to_entry())
    )
    assert len(caplog.records) == 1
    assert reason in caplog.text


def test_a_result_from_another_jax_is_a_hint_until_it_is_tuned_again():
    folders.user().save([result(48, 32, jax="0.4")])
    assert chosen(48) == (32, "your results for JAX 0.4")
    folders.user().save([result(48, 64)])
    assert chosen(48) == (64, "your tuning results")
    assert len(folders.user().results()) == 2


def test_a_retired_knob_is_ignored_with_a_warning_and_a_new_one_follows_the_model(caplog):
    folders.user().save([result(48, knobs={"block": 64, "swizzle": True})])
    assert choose(problem(48), CPU, mode=Mode("cached")).config == Blocks(64, 2)
    assert "lacks: swizzle" in caplog.text


def test_an_unwritable_cache_warns_once_and_serves_this_process(tmp_path, monkeypatch, caplog):
    (tmp_path / "a-file").touch()
    monkeypatch.setenv(folders.CACHE_VARIABLE, str(tmp_path / "a-file" / "cache"))
    folders.user().save([result(48)])
    folders.user().save([result(512)])
    assert (chosen(48)[0], chosen(512)[0]) == (64, 64)
    assert len(caplog.records) == 1


def test_a_read_only_file_is_read_and_never_rewritten(cache):
    folders.user().save([result(48)])
    before = (cache / "cpu.json").read_bytes()
    (cache / "cpu.json").chmod(0o444)
    folders.user().save([result(512, 32)])
    assert (chosen(48)[0], chosen(512)[0]) == (64, 32)
    assert folders.user().remove(lambda _: True) == 1
    assert (cache / "cpu.json").read_bytes() == before


def test_eight_processes_and_eight_threads_lose_nothing(cache):
    def write(found):
        for each in found:
            folders.Store(cache).write([each])

    shares = [[result(100 * writer + index) for index in range(1, 5)] for writer in range(16)]
    with warnings.catch_warnings(action="ignore"):  # Forking is safe here: the children never touch JAX.
        processes = [multiprocessing.get_context("fork").Process(target=write, args=[x]) for x in shares[:8]]
        for process in processes:
            process.start()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(write, shares[8:]))
    for process in processes:
        process.join()
    assert {each.key for each in folders.user().results()} == {each.key for x in shares for each in x}


def test_the_cache_command_lists_exports_clears_and_merges(tmp_path, capsys):
    folders.user().save([result(48), result(48, 32, device_kind="NVIDIA [bold]L4")])
    exported = str(tmp_path / "exported.json")
    assert main(["cache"]) == 0
    assert "NVIDIA [bold]L4" in capsys.readouterr().out
    assert main(["cache", "export", exported]) == main(["cache", "clear", "--device", "CPU"]) == 0
    assert [each.device_kind for each in folders.user().results()] == ["NVIDIA [bold]L4"]
    assert main(["cache", "merge", exported]) == 0
    assert (len(folders.user().results()), chosen(48)[0]) == (2, 64)


def test_the_cache_command_refuses_files_that_are_not_results(tmp_path, capsys):
    folders.user().save([result(48)])
    notes = tmp_path / "notes.json"
    notes.write_text('{"mine": 1}')
    assert main(["cache", "merge", str(notes)]) == main(["cache", "export", str(notes)]) == 2
    assert capsys.readouterr().err.count('lacks "format"') == 2
    assert notes.read_text() == '{"mine": 1}'


def test_merging_keeps_a_wider_search_unless_its_kernel_has_changed(tmp_path, capsys):
    folders.user().save([result(48, 64), result(512, 64, version=0)])
    (tmp_path / "new.json").write_text(file_of(*(result(x, 32, search="quick") for x in (48, 512))))
    assert main(["cache", "merge", str(tmp_path / "new.json")]) == 0
    assert (chosen(48)[0], chosen(512)[0]) == (64, 32)
    assert "Kept 1 result from a wider search" in capsys.readouterr().out


def test_a_merged_folder_gives_what_its_own_lookups_found(tmp_path):
    part = tmp_path / "part"
    part.mkdir()
    (part / "cut-off.json").write_text("{")
    (part / "cpu.json").write_text(file_of(result(48, 64)))
    (part / "cpu.2.json").write_text(file_of(result(48, 32)))
    assert main(["cache", "merge", str(part)]) == 0
    assert chosen(48)[0] == 32


def test_the_cache_command_says_when_it_had_nothing_to_do(tmp_path, cache, capsys):
    folders.user().save([result(48)])
    (cache / "cpu.json").chmod(0o444)
    exported = tmp_path / "exported.json"
    assert main(["cache", "merge", str(tmp_path)]) == 2
    assert main(["cache", "--device", "H1000", "export", str(exported)]) == 2
    assert main(["cache", "clear"]) == main(["cache", "clear", "--cache-dir", str(tmp_path / "typo")]) == 0
    printed = capsys.readouterr()
    assert "holds no tuning results" in printed.err
    assert "no results to export with --device H1000" in printed.err
    assert "Left 1 result in read-only" in printed.out
    assert list(tmp_path.iterdir()) == [cache]


def test_a_rewritten_file_keeps_its_mode_and_its_link(tmp_path, cache):
    team = tmp_path / "team.json"
    team.write_text(file_of(result(48)))
    team.chmod(0o660)
    cache.mkdir()
    (cache / "cpu.json").symlink_to(team)
    folders.user().save([result(512)])
    assert (len(folders.read(team)), team.stat().st_mode & 0o777) == (2, 0o660)
