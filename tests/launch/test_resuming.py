"""`generate --input` after the file of requests has changed. A stand-in for the engine notes what it is asked."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints_convert import open_checkpoint
from launch.main import run
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.request import SampledToken
from specstream_jax.core.text_files import checksum
from specstream_jax.files import answering
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.files.resuming import open_results
from specstream_jax.text.tools import tool_rule
from tests.tiny import TINY

MODEL = TINY / "qwen3"
# Written by release 0.1.0 with these flags, and cut short by one line.
RELEASED = TINY.parent / "batch_v1"
# Written by commit 8351d3e with MORE_FLAGS too, and cut short by one line.
SECOND = TINY.parent / "batch_v2"
MORE_FLAGS = ["--top_k=5", "--presence_penalty=0.5", '--logit_bias={"3": 1}']
FLAGS = ["--max_tokens=2", "--temperature=0", "--stop_token_ids=7,9"]


def ask(token, **more):
    return {"prompt_ids": [token], **more}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write(path, records):
    path.write_text("".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in records))


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """Each answer is its prompt's first token, and then a number that no other answer has."""
    asked, serial = [], itertools.count(10)

    class Scripted:
        def __init__(self, options):
            self.requests = RequestMaker(open_checkpoint(options.model), None, None, 64, 64)
            self.engine = SimpleNamespace(
                stats=lambda: SimpleNamespace(output_tokens=0, accept_length=1, streamed_bytes=0)
            )

        def run(self, requests):
            for request in requests:
                asked.append(request.tokens[0])
                request.extend([SampledToken(asked[-1]), SampledToken(next(serial))])
                yield request

        def close(self):
            pass

    def batch(records=None, *flags, status=0):
        """Returns what was asked."""
        if records is not None:
            write(tmp_path / "in.jsonl", records)
        asked.clear()
        assert run(["generate", str(MODEL), "--input=in.jsonl", "--output=out.jsonl", *FLAGS, *flags]) == status
        return list(asked)

    monkeypatch.setattr(answering, "LLMEngine", Scripted)
    monkeypatch.chdir(tmp_path)
    return batch


def answers(name="out.jsonl"):
    return {result["id"]: result.get("token_ids") for result in read(Path(name))}


def test_a_corrected_line_alone_is_answered(batch):
    assert batch([ask(20, id="a"), ask(21, id="b", max_tokens=-1), "{oops"], status=1) == [20]
    assert batch([ask(20, id="a"), ask(21, id="b", max_tokens=2.0), ask(22)]) == [21, 22]
    assert answers() == {"a": [20, 10], "b": [21, 11], 3: [22, 12]}
    assert not Path("out.jsonl.superseded").exists()


def test_answers_follow_their_lines_and_return_with_them(batch):
    first = [ask(20), ask(21), ask(21), ask(22, id="x"), ask(23, id="y")]
    batch(first)
    assert batch([ask(24), {"ID": "x", "promptIds": [22], "seed": None}, ask(21), ask(20), ask(25, id="y")]) == [24, 25]
    assert answers() == {1: [24, 15], "x": [22, 13], 3: [21, 12], 4: [20, 10], "y": [25, 16]}
    assert answers("out.jsonl.superseded") == {2: [21, 11], "y": [23, 14]}
    assert batch(first) == []
    assert answers() == {1: [20, 10], 2: [21, 11], 3: [21, 12], "x": [22, 13], "y": [23, 14]}
    assert answers("out.jsonl.superseded") == {1: [24, 15], "y": [25, 16]}


def test_an_answer_that_was_set_aside_does_not_serve_other_settings(batch):
    batch([ask(20)])
    batch([ask(21)])
    Path("out.jsonl").unlink()
    assert batch([ask(20)], "--temperature=1") == [20]


LINES = st.builds(ask, st.integers(20, 22), id=st.sampled_from([None, "a", 2]), seed=st.sampled_from([None, 1, "bad"]))


@settings(max_examples=40)
@given(st.lists(st.lists(LINES, min_size=1, max_size=5), min_size=2, max_size=4))
def test_after_any_edits_each_line_has_its_own_result_and_no_work_is_repeated(tmp_path_factory, versions):
    folder, made = tmp_path_factory.mktemp("edits"), []
    for lines in versions:
        write(folder / "in", lines)
        with contextlib.closing(open_results(folder / "out", RequestFile(folder / "in"))) as results:
            results.begin({})
            for line in results.missing():
                results.add(line, {"text": line.record, "serial": len(made)})
                made.append(line.record)
        found = read(folder / "out")
        assert len(found) == len(lines)
        for number, line in enumerate(lines, 1):
            [result] = [
                each for each in found if (each["id"], each.get("line", number)) == (line["id"] or number, number)
            ]
            assert result["text"] == line
        assert sorted(each["serial"] for each in found + read(folder / "out.superseded")) == list(range(len(made)))
    assert all(made.count(line) == max(lines.count(line) for lines in versions) for line in made)


@pytest.mark.parametrize("steps", range(3))
def test_a_kill_while_the_results_are_rearranged_loses_no_answer(batch, monkeypatch, steps):
    batch([ask(20), ask(21)])
    batch([ask(21), ask(22)])
    replace, count = Path.replace, itertools.count()

    def killed(*paths):
        if next(count) == steps:
            raise KeyboardInterrupt
        return replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        batch([ask(22), ask(20)], status=130)
    assert batch([ask(20), ask(21), ask(22)]) == []
    assert answers() == {1: [20, 10], 2: [21, 11], 3: [22, 12]}


def test_results_saved_by_an_editor_keep_their_last_answer(batch):
    batch([ask(20), ask(21), ask(22)])
    kept = Path("out.jsonl").read_text().splitlines()[1:]
    Path("out.jsonl").write_bytes("\r\n\r\n".join(kept).encode("utf-8-sig"))
    assert batch() == [20]
    assert answers() == {1: [20, 13], 2: [21, 11], 3: [22, 12]}


def test_rearranged_results_keep_their_link_permissions_and_lock(batch):
    Path("real").touch(0o600)
    Path("out.jsonl").symlink_to("real")
    batch([ask(20), ask(21)])
    write(Path("in.jsonl"), [ask(21)])
    note = json.loads(Path("out.jsonl.run").read_text())
    with contextlib.closing(open_results(Path("out.jsonl"), RequestFile("in.jsonl"))) as results:
        results.begin(note["run"])
        batch(status=2)
    assert answers("real") == {1: [21, 11]} and Path("real").stat().st_mode & 0o777 == 0o600


def test_a_users_file_in_the_notes_place_is_left_alone(batch):
    Path("out.jsonl.run").write_text("#!/bin/sh")
    batch([ask(20)], status=2)
    assert Path("out.jsonl.run").read_text() == "#!/bin/sh"


def test_no_bad_line_stops_the_others(batch, monkeypatch):
    encode = RequestMaker.encode
    monkeypatch.setattr(RequestMaker, "encode", lambda maker, ids, **_: encode(maker, ids) if ids != [13] else 1 / 0)
    deep = [f'{{"{name}": {"[" * depth}{"]" * depth}}}' for name in ("id", "prompt") for depth in range(850, 1001, 10)]
    bad = [ask(13), '{"prompt": "\0"}', ask(10**400), ask(20, seed=1e999), "9" * 5000, *deep]
    assert batch(['["torn', ask(20), *bad, ask(21)], status=1) == [20, 21]
    assert batch(status=1) == []
    assert len(answers()) == len(bad) + 3


def test_a_strict_tool_in_a_file_binds_the_reply():
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    maker = mock.Mock()
    RequestLine(RequestFile("in"), 1, {"messages": [], "tools": tools}).request(maker)
    _, _, rule = maker.make.call_args.args
    assert rule == tool_rule(tools, "auto")


def test_verbosity_in_a_file_reaches_the_template_beside_the_flags_variables():
    maker = mock.Mock()
    RequestLine(RequestFile("in", template_kwargs={"a": 1}), 1, {"messages": [], "verbosity": "low"}).prompt(maker)
    assert maker.encode_chat.call_args.args[2] == {"a": 1, "verbosity": "low"}


def test_a_run_of_the_first_release_resumes_and_may_then_change(batch, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    lines, before = read(Path("in.jsonl")), [each for each in read(Path("out.jsonl")) if "error" not in each]
    assert batch(None, "--cache_salt=secret", status=1) == [24]
    assert batch([*lines[:3], ask(23), lines[4]]) == [23]
    after = [{name: each[name] for name in old} for old, each in zip(before, read(Path("out.jsonl")), strict=False)]
    assert after == before and len(before) == 3
    assert "secret" not in Path("out.jsonl.run").read_text()


@pytest.mark.parametrize("end", ["\n", ""])
def test_a_run_of_the_first_release_may_have_gained_lines(batch, tmp_path, end):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    lines, before = read(Path("in.jsonl")), answers()
    Path("in.jsonl").write_text(Path("in.jsonl").read_text().rstrip() + end)
    note = Path("out.jsonl.run")
    note.write_text(note.read_text().replace(checksum([RELEASED / "in.jsonl"]), checksum(["in.jsonl"])))
    assert batch([*lines, ask(23)], status=1) == [24, 23]
    assert answers() == before | {5: [24, 10], 6: [23, 11]}


def test_a_run_of_the_first_release_may_change_once_its_answers_have_checksums(batch, tmp_path):
    """A kill may come before its note is replaced."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    batch(status=1)
    shutil.copy(RELEASED / "out.jsonl.run", tmp_path)
    assert batch([ask(21), ask(25)]) == [25]


def test_a_run_of_the_first_release_is_not_matched_by_guess(batch, tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    lines = read(Path("in.jsonl"))
    batch([*lines[:3], ask(23), lines[4]], status=2)
    assert Path("out.jsonl").read_bytes() == (RELEASED / "out.jsonl").read_bytes()
    *_, old, _, new, _, _ = capsys.readouterr().err.split()  # replace OLD by NEW in NOTE
    Path("out.jsonl.run").write_text(Path("out.jsonl.run").read_text().replace(old, new))
    assert batch() == [23, 24]


def test_a_run_from_before_the_newer_sampling_fields_resumes(batch, tmp_path):
    shutil.copytree(SECOND, tmp_path, dirs_exist_ok=True)
    before = [each for each in read(Path("out.jsonl")) if "error" not in each]
    assert batch(None, *MORE_FLAGS) == [23, 24]  # the first had failed for its metadata
    assert read(Path("out.jsonl"))[:3] == before and len(answers()) == 4
    assert Path("out.jsonl.run").read_bytes() == (SECOND / "out.jsonl.run").read_bytes()
    assert not Path("out.jsonl.superseded").exists()


def call(token, custom_id, **more):
    body = {"prompt": [token], "return_token_ids": True, **more}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def replies(name="out.jsonl"):
    """The tokens of each choice, or the status of a refusal."""
    found = {}
    for result in read(Path(name)):
        response = result["response"] or {"status_code": None}
        choices = not result["error"] and [choice["token_ids"] for choice in response["body"]["choices"]]
        found[result["id"], result["custom_id"]] = choices or response["status_code"]
    return found


def test_answers_in_openais_shape_follow_their_lines_and_failures_are_tried_again(batch):
    first = ["{torn", call(20, "a"), call(21, "b", top_p=7), call(22, "c", n=2), call(20, "a")]
    assert batch(first, status=1) == [20, 22, 22, 20]
    assert replies() == {
        ("batch_req_1", None): None,
        ("batch_req_2", "a"): [[20, 10]],
        ("batch_req_3", "b"): 400,
        ("batch_req_4", "c"): [[22, 11], [22, 12]],
        ("batch_req_5", "a"): [[20, 13]],
    }
    assert batch([call(22, "c", n=2, model="other"), call(20, "a"), call(21, "b")]) == [21]
    assert replies() == {
        ("batch_req_1", "c"): [[22, 11], [22, 12]],
        ("batch_req_2", "a"): [[20, 10]],
        ("batch_req_3", "b"): [[21, 14]],
    }
    assert replies("out.jsonl.superseded") == {("batch_req_5", "a"): [[20, 13]]}
    assert batch(first, status=1) == []
    assert replies()["batch_req_5", "a"] == [[20, 13]]


@pytest.mark.parametrize("line", [ask(20, n=3), call(20, "a", n=3)], ids=["ours", "openai"])
def test_a_line_is_written_only_with_all_its_choices(batch, monkeypatch, line):
    whole = answering.LLMEngine.run

    def interrupted(engine, requests):
        yield from itertools.islice(whole(engine, requests), 2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(answering.LLMEngine, "run", interrupted)
        assert batch([line], status=130) == [20, 20]
    assert read(Path("out.jsonl")) == []
    assert batch() == [20, 20, 20]
    assert batch() == [] and len(read(Path("out.jsonl"))) == 1


def test_a_line_that_is_no_call_says_why(batch, capsys):
    good = call(20, "a")
    causes = {
        "custom_id must be": {"body": good["body"]},
        "method must be POST": good | {"method": "GET"},
        "url must be": good | {"url": 1},
        "no url '/v1/embeddings'": good | {"url": "/v1/embeddings"},
        "body must be": good | {"body": "{}"},
        "no field 'prompt'": good | {"prompt": "Hi"},
        "not valid JSON": "{torn",
    }
    assert batch([*causes.values(), {"Custom ID": 7, "Body": good["body"]}], status=1) == [20]
    for cause, result in zip(causes, read(Path("out.jsonl")), strict=False):
        assert cause in result["error"]["message"]
    assert "The first: in.jsonl, line 1: custom_id must be" in capsys.readouterr().err
