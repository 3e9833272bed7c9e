"""Most tests script the model's replies, and so compile nothing. The last runs the engine."""

import contextlib
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from checkpoints_convert import open_checkpoint
from launch.main import run
from specstream_jax import LLM, SamplingParams
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.request import SampledToken
from specstream_jax.engine.opening import load_text
from specstream_jax.evaluation import run as evaluation
from specstream_jax.evaluation.answers import AnswerFile
from specstream_jax.evaluation.datasets import DATASETS

SUMS = [{"question": f"What is {n} + 4?", "answer": f"Add them.\n#### {n + 4}"} for n in range(1, 5)]


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


def answers(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


@pytest.fixture
def script(monkeypatch):
    """Stands in for the engine, and ends requests out of order."""
    script = SimpleNamespace(reply="It is 7.", asked=[], loads=0, interrupt_after=None)

    class Scripted:
        def __init__(self, options):
            script.loads += 1
            checkpoint = open_checkpoint(options.model)
            self.requests = RequestMaker(checkpoint, *load_text(options, checkpoint.folder), 1024, 1024)

        def run(self, requests):
            tokenizer = self.requests.tokenizer
            for request in reversed(list(requests)):
                if len(script.asked) == script.interrupt_after:
                    raise KeyboardInterrupt
                script.asked.append(tokenizer.decode(request.tokens))
                request.extend([SampledToken(token) for token in [*tokenizer.encode_plain(script.reply), 2]])
                request.rounds = 4
                yield request

        def close(self):
            pass

    monkeypatch.setattr(evaluation, "LLMEngine", Scripted)
    return script


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def command(talking_model, tmp_path, output, capsys):
    sums = write(tmp_path / "sums.jsonl", SUMS)

    def command(*flags, source=sums, status=0):
        common = [f"--model={talking_model}", "--dataset=gsm8k", f"--output={output}"]
        ended = run(["eval", *common, *([f"--input={source}"] if source else []), *flags])
        printed = capsys.readouterr()
        assert ended == status, printed.err
        return printed.err if status else printed.out

    return command


def test_it_prints_score_speed_and_accept_length(script, command, output):
    printed = command()
    assert "gsm8k: 4 questions\naccuracy: 25.00% (standard error 25.00)\n" in printed
    assert "output tokens/s (36 in" in printed and "accept length: 2.00" in printed
    assert [answer["question"] for answer in answers(output) if answer["scores"]["accuracy"]] == [3]
    assert command() == printed and script.loads == 1


def test_a_reply_that_was_cut_off_is_counted_apart(script, command, output):
    script.reply = "First 7 apples, and then"
    assert "accuracy: 0.00% (standard error 0.00)\nreplies cut off by max_tokens: 4, scored 0" in command(
        "--max_tokens=9"
    )
    assert [answer["scores"] for answer in answers(output)] == [{"accuracy": 0}] * 4
    # Release 0.1.0 gave such a reply credit.
    header, *lines = output.read_text().replace('"accuracy": 0.0', '"accuracy": 1.0').splitlines(keepends=True)
    output.write_text("".join([header, lines[0].replace('"length"', '"stop"'), *lines[1:]]))
    printed = command("--max_tokens=9")
    assert "accuracy: 25.00%" in printed and "3, scored 0\naccuracy of the other 1: 100.00%" in printed


def test_an_interrupted_run_resumes_and_the_limit_may_change(script, command, output):
    script.interrupt_after = 2
    command("--limit=3", status=130)
    assert [answer["question"] for answer in answers(output)] == [3, 2]
    script.interrupt_after = None
    assert "4 questions\naccuracy: 25.00%" in command()
    assert "2 questions\naccuracy: 0.00%" in command("--limit=2")
    assert len(script.asked) == len(set(script.asked)) == len(answers(output)) == 4


def test_a_kill_at_any_byte_loses_only_the_torn_line(script, command, output):
    command()
    whole = output.read_bytes()
    header, first = (len(line) for line in whole.splitlines(keepends=True)[:2])
    for size, kept in {5: 0, header - 1: 0, header + 9: 0, header + first: 1, len(whole) - 1: 3}.items():
        output.write_bytes(whole[:size])
        script.asked.clear()
        command()
        assert len(script.asked) == 4 - kept
        assert sorted(answer["question"] for answer in answers(output)) == [1, 2, 3, 4]


def test_another_run_is_refused_and_the_file_is_left_alone(
    script, command, output, tmp_path, talking_model, near_draft
):
    model = shutil.copytree(talking_model, tmp_path / "model")
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}")
    same = [f"--model={model}", f"--chat_template={template}"]
    command(*same, "--limit=2")
    before = output.read_bytes() + b'{"question": 3, "pro'
    output.write_bytes(before)

    assert "max_tokens was 512, and is now 9" in command(*same, "--max_tokens=9", status=2)
    assert 'residency was the default, and is now "offload"' in command(*same, "--residency=offload", status=2)
    assert "data_checksum was" in command(*same, source=write(tmp_path / "fewer.jsonl", SUMS[:3]), status=2)
    template.write_text("{{ messages[0].content }}!")
    assert "model_checksum was" in command(*same, status=2)
    template.write_text("{{ messages[0].content }}")
    shutil.copy(near_draft / "model.safetensors", model)
    assert "model_checksum was" in command(*same, status=2)
    assert output.read_bytes() == before and script.loads == 1


def test_a_run_goes_on_with_the_embedding_table_elsewhere(script, command):
    command("--limit=1", "--host_embedding=false")
    assert "4 questions" in command() and len(script.asked) == 4


def test_the_drafts_key_is_not_written_down(script, command, output):
    flags = ["--draft_address=tcp://127.0.0.1:1", "--draft_key=secret"]
    command(*flags, "--limit=1")
    assert "secret" not in output.read_text()
    output.write_text(output.read_text().replace('"run": {', '"run": {"draft_key": "secret", '))  # as 0.1.0 had it
    assert "4 questions" in command(*flags) and len(script.asked) == 4


def test_a_run_with_no_answers_binds_nobody(script, command):
    assert "the KV budgets hold" in command(
        "--device_kv_bytes=200KB", "--host_kv_bytes=0", "--chunk_tokens=16", status=2
    )
    assert script.loads == 0 and "4 questions" in command()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "is no file of answers"),
        ('{"specstream_eval": 2}\n', "has format 2"),
        ('{"specstream_eval": 1, "run": {}}\n{"question": 1}\n', "line 2 is damaged"),
    ],
)
def test_other_files_are_never_overwritten(command, output, content, message):
    output.write_text(content)
    assert message in command(status=2) and output.read_text() == content


def test_two_runs_cannot_share_a_file(command, output):
    with contextlib.closing(AnswerFile(output)):
        assert "Another run is writing" in command(status=2)


def test_longbench_loses_the_middle_of_a_document(script, command, tmp_path, output):
    record = {f"choice_{letter}": letter * 3 for letter in "ABCD"} | {"question": "Is $C_A$ set?", "answer": "B"}
    documents = ["Short.", "START" + "é" * 400 + "END", "START" + "x" * 9000 + "END"]
    source = write(tmp_path / "data.json", [record | {"context": document} for document in documents])
    (tmp_path / "prompt.txt").write_text("[$DOC$] $Q$ $C_A$ $C_B$ $C_C$ $C_D$")
    script.reply = "The correct answer is (B)"
    flags = ["--dataset=longbench_v2", "--max_context=328", f"--prompt_template={tmp_path / 'prompt.txt'}"]
    printed = command(*flags, source=source)
    assert "accuracy: 100.00%" in printed and "shortened to fit max_context: 2" in printed
    assert all("] Is $C_A$ set? AAA BBB CCC DDD" in prompt for prompt in script.asked)
    assert all("[START" in prompt and "END]" in prompt for prompt in script.asked[:2])
    assert all(190 < answer["prompt_tokens"] <= 200 for answer in answers(output)[:2])


def test_mrcr_comes_from_the_hub_and_leaves_out_what_is_too_long(script, command, tmp_path, output, monkeypatch):
    def record(length):
        turns = [("user", "A poem."), ("assistant", "a" * length), ("user", "Again.")]
        prompt = json.dumps([{"role": role, "content": content} for role, content in turns])
        return {"prompt": prompt, "answer": "x9Zred fox", "random_string_to_prepend": "x9Z", "n_chars": length}

    def download(repository, name, repo_type):
        assert (repository, repo_type) == ("openai/mrcr", "dataset")
        return str(write(tmp_path / name, [record(2000), record(5)]))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    script.reply, flags = "red fox", ["--dataset=mrcr", "--max_tokens=16"]
    printed = command(*flags, "--limit=2", source=None)
    assert (
        "token_f1: 100.00%" in printed and "match_ratio: 0.00%" in printed and "too long for max_context: 2" in printed
    )
    assert sorted(answer["question"] for answer in answers(output)) == [2, 4]
    assert "mrcr: 6 questions" in command(*flags, source=tmp_path)  # the same files, as a folder


def test_a_failed_download_and_a_missing_pyarrow_name_the_remedy(command, monkeypatch):
    def download(*_, **__):
        raise ConnectionError("No route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "openai/gsm8k: No route. Check the network" in command(source=None, status=2)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "Install the eval extra" in command(source=None, status=2)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--dataset=gsm", None, "one of gsm8k, longbench_v2, mrcr"),
        ("--limit=0", None, "limit must be"),
        ("--max_tokens=1024", None, "leaves no room"),
        ("--max_tokens=1000", None, "No question fits"),
        ("--dataset=longbench_v2", None, "record 1: longbench_v2 needs the field 'context'"),
        ("--input=nowhere.jsonl", None, "Check the path"),
        ("--model=tests/data/tiny/qwen3", None, "has no tokenizer"),
        ("--input={}", "", "holds no questions"),
        ("--input={}", "PAR1 and no more", "Download it again"),
        ("--input={}", json.dumps(SUMS[0]) + '\n{"question', "record 2: this is not valid JSON"),
        ("--input={}", '{"question": "1 + 1?", "answer": "2"}', "ends with #### and a number"),
        ("--input={}", '{"question": " ", "answer": "#### 2"}', "The question is empty"),
        ("--prompt_template={}", "$DOC$ $Q$", "needs exactly the placeholders $Q$"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(script, command, tmp_path, flag, content, message):
    (tmp_path / "file").write_text(content or "")
    assert message in command(flag.format(tmp_path / "file"), status=2) and script.loads == 0


def test_help_imports_no_jax():
    code = "import sys; from launch.main import run; run(['eval', '-h']); run(['plan', '-h']); "
    subprocess.run([sys.executable, "-c", code + "assert not {'jax', 'pyarrow'} & set(sys.modules)"], check=True)


@pytest.mark.slow
def test_the_engine_answers_as_it_does_in_a_chat(command, output, talking_model):
    assert "gsm8k: 2 questions" in command("--limit=2", "--max_tokens=4", "--dtype=float32")
    dataset = DATASETS["gsm8k"]
    chats = [dataset.question(record, dataset.template).messages("") for record in SUMS[:2]]
    with LLM(talking_model, dtype="float32") as llm:
        results = llm.chat(
            chats, SamplingParams(max_tokens=4, temperature=0), chat_template_kwargs={"enable_thinking": False}
        )
    recorded = {answer["question"]: answer["token_ids"] for answer in answers(output)}
    assert recorded == {1: results[0].token_ids, 2: results[1].token_ids}
