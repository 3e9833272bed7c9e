import csv
import itertools
import json

import numpy as np
import pytest

from launch.main import run
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.core.proposal import Proposal
from specstream_jax.drafting.streams import likeliest_paths
from specstream_jax.engine.opening import open_models
from specstream_jax.executor.metadata import AttentionMetadata
from specstream_jax.executor.pruning import Guide, likeliest
from specstream_jax.files.requests import RequestFile
from specstream_jax.training import trainer
from specstream_jax.training.batches import PackShape, VocabularySampler, batches, fit_shape, shuffled
from specstream_jax.training.columns import Columns
from specstream_jax.training.pairs import Pair, hold_out, read_pairs
from specstream_jax.training.workspace import Progress, Workspace
from tests.tiny import random_prompt

PAIRS = [("a, b; c", 'say "é"'), ("two\nlines", "x"), ("alone", None)]
LINES = [json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in PAIRS]
CSV = '"a, b; c"{0}"say ""é"""\n\n"two\nlines"{0}x\nalone\n'


@pytest.fixture(scope="module")
def maker(talking_model):
    base, _, tokenizer, template = open_models(Options(model=talking_model))
    return RequestMaker(base, tokenizer, template, 100, 100)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(LINES),
        f"[\n{','.join(LINES)}]".replace("prompt", "Prompt"),
        "mr,ref\n" + CSV.format(","),
        "```csv\nnote,summary\n" + CSV.format(",") + "```",
        "\nPROMPT; Completion\n" + CSV.format(";"),
        "sep=\t\nprompt\tanswer\n" + CSV.format("\t"),
        'id,Answer,Question,category\n1,"say ""é""","a, b; c",\n2,x,"two\nlines",n\n3,,alone,\n',
        "Pairs, as of March;\n;\nDraft\nsource_text;summary\n" + CSV.format(";"),
        ',text,label\n0,"a, b; c","say ""é"""\n,text,label\n1,"two\nlines",x\n2,alone,\n',
    ],
    ids=[
        "lines",
        "array",
        "two columns",
        "markdown",
        "semicolons",
        "tabs",
        "named columns",
        "title rows",
        "joined from pandas",
    ],
)
def test_pairs_as_people_save_them(tmp_path, maker, text, encoding, end):
    (tmp_path / "pairs").write_bytes(text.replace("\n", end).encode(encoding))
    encode = maker.tokenizer.encode
    expected = [(tuple(encode(prompt)), (*encode(answer), 2) if answer else ()) for prompt, answer in PAIRS]
    assert read_pairs(RequestFile(tmp_path / "pairs"), maker) == expected


@pytest.mark.parametrize("form", ["csv", "json"])
@pytest.mark.parametrize(
    ("record", "columns", "prompt"),
    [
        ({"question": "Q", "answer": "A"}, None, "Q"),
        ({"context": "C", "question": "Q", "answer": "A"}, None, "C\n\nQ"),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, None, "Q\n\nI"),
        ({"instruction": "Q", "input": "", "output": "A"}, None, "Q"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "open_qa"}, None, "C\n\nQ"),
        (
            {"Frage": "Q", "Der Text": "C", "Antwort": "A", "x": "1"},
            Columns(["Der Text", "frage"], "Antwort"),
            "C\n\nQ",
        ),
    ],
)
def test_every_column_that_matters_is_used(tmp_path, maker, form, record, columns, prompt):
    with (tmp_path / "pairs").open("w") as file:
        if form == "csv":
            csv.writer(file).writerows([record, record.values()])
        else:
            json.dump(record, file)
    [pair] = read_pairs(RequestFile(tmp_path / "pairs"), maker, columns=columns)
    assert [maker.tokenizer.decode(ids) for ids in (pair.prompt, pair.completion[:-1])] == [prompt, "A"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello,Hi\nHow are you?,Fine\nHello,Hi\n", [["Hello", "Hi"], ["How are you?", "Fine"], ["Hello", "Hi"]]),
        ("Frage;Antwort\nWer?;Ich\n", [["Frage", "Antwort"], ["Wer?", "Ich"]]),
        ("Utterance,Intent\nWhy?,question\n", [["Utterance", "Intent"], ["Why?", "question"]]),
        ('cat\n"dog, bird"\nfish; ant\n', [["cat", ""], ["dog, bird", ""], ["fish; ant", ""]]),
        ("id,Frage,Antwort\n1,Wer?,Ich\n", [["Wer?", "Ich"]]),
        ("customer_says,agent_says\nWho?,Me\n", [["Who?", "Me"]]),
    ],
)
def test_any_short_names_make_a_header_and_one_that_may_be_a_pair_is_kept(tmp_path, maker, text, expected):
    (tmp_path / "pairs").write_text(text)
    pairs = read_pairs(RequestFile(tmp_path / "pairs"), maker)
    decode = maker.tokenizer.decode
    assert [[decode(prompt), decode(completion[:-1])] for prompt, completion in pairs] == expected


def test_a_training_that_began_without_its_first_line_resumes(tmp_path, talking_model, monkeypatch):
    """Release 0.1.0 took any short names for a header."""
    learned = []

    def learn(model, devices, base, pairs, training, workspace):
        learned.append(pairs)
        workspace.save(Progress(1, 2, {}), [])
        raise KeyboardInterrupt

    def train(text):
        (tmp_path / "pairs").write_text(text)
        return run(["train_streams", str(talking_model), f"--input={tmp_path / 'pairs'}", f"--output={tmp_path / 'o'}"])

    monkeypatch.setattr(trainer, "_learn", learn)
    assert train("prompt,completion\nWer?,Ich\n") == train("Frage,Antwort\nWer?,Ich\n") == 130
    assert learned[0] == learned[1]
    assert train("prompt,completion\nFrage,Antwort\nWer?,Ich\n") == 2


def test_a_finished_training_removes_only_its_own_files(tmp_path):
    workspace = Workspace(tmp_path / "out", {})
    workspace.save(Progress(1, 1, {}), [np.zeros(1)])
    (workspace.folder / "train.log").write_text("mine")
    workspace.remove()
    assert [path.name for path in workspace.folder.iterdir()] == ["train.log"]


def test_a_conversation_may_end_with_its_answer(tmp_path, maker):
    asked, answer = [{"role": "user", "content": "Hi"}], [{"type": "text", "text": "<|im_start|>"}]
    records = [
        {"messages": [*asked, {"role": "assistant", "content": answer}]},
        {"prompt": "Hi", "completion": "<|im_start|>"},
    ]
    (tmp_path / "pairs").write_text(json.dumps(records))
    first, second = read_pairs(RequestFile(tmp_path / "pairs", prompts_are_messages=True), maker)
    assert first == second and list(first.prompt) == maker.encode_chat(asked) and 1 not in first.completion


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no pairs"),
        ("prompt,completion\n", "holds no pairs"),
        ("a,b,c\n1,2,3\n", "line 1 has .'a', 'b', 'c'"),
        ("In Paris, what should I see?\nHi\n", "Start it with the header"),
        ("Hello!,Hi\nHow are you?,Fine\n", "Start it with the header"),
        ("My pairs\nFrage;Antwort\n1;2\n", "Start it with the header"),
        ("Hello,Hi\nquestion,answer\n1,2\n", "line 1: this is above the header"),
        ("passage,question,answer\n1,2,3\n", "'passage' would be left out.*--prompt_columns"),
        ('{"passage": "1", "question": "2"}', "no field 'passage'.*--prompt_columns"),
        ("prompt,,completion\n1,why,3\n", "column 2 holds text"),
        ("prompt,category\n1,2\n", "'category' would be left out"),
        ('# Pairs\n{"prompt": "a"}', "line 1: this is not JSON"),
        ("prompt,prompt\n1,2\n", "the same name"),
        ("system,prompt,completion\n1,2,3\n", "use JSON Lines"),
        ('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [1]}]}', "has calls"),
        ('a,b\n"1\n1",2\n3,4,5\n', "line 4: this has more cells"),
        ('a,b\n1,2\n"3,4\n', "line 3: this is not valid CSV"),
        ("a,b\n,2\n", "line 2: The column 'a' is empty"),
        ('{"prompt": "a"}\n{"prompt": "a", "completon": "b"}', "line 2: .* Did you mean completion"),
        ('{"prompt": "a", "completion": 5}', "completion must be text"),
        ('{"prompt": "a", "completion_ids": [999]}', "token id 999"),
        (json.dumps({"prompt": "a", "completion": "b" * 100}), "needs 102 tokens"),
    ],
)
def test_a_bad_pair_is_named(tmp_path, maker, text, message):
    (tmp_path / "pairs").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_pairs(RequestFile(tmp_path / "pairs"), maker)


def some_pairs(vocab_size=256):
    prompts = [(1, 2, *random_prompt(1 + seed % 17, seed % 40)) for seed in range(120)]
    return [Pair(prompt, tuple(random_prompt(1 + n % 23, n, vocab_size))) for n, prompt in enumerate(prompts * 2)]


def test_no_held_out_prompt_is_learned():
    kept, held = hold_out(some_pairs())
    assert len(held) == 6 and len(kept) == 228 and not {pair.prompt for pair in kept} & {pair.prompt for pair in held}
    assert hold_out(some_pairs()[:1]) == (some_pairs()[:1], [])


def test_packs_hold_every_token_once_with_its_own_context():
    pairs, found = some_pairs(), []
    for batch in batches(itertools.islice(shuffled(pairs, 3), len(pairs)), fit_shape(pairs, 2), packs=3):
        for tokens, positions, enter, leave, sites, targets in zip(*batch, strict=True):
            for row, ahead in zip(sites[targets[:, 0] >= 0], targets, strict=False):
                seen = (enter <= enter[row]) & (enter[row] < leave)
                assert list(positions[seen]) == list(range(seen.sum()))
                found.append((tuple(tokens[seen]), tuple(ahead[ahead >= 0])))
    expected = [((*prompt, *rest[:i]), rest[i : i + 3]) for prompt, rest in pairs for i in range(len(rest))]
    assert sorted(found) == sorted(expected)


def test_a_sampled_softmax_has_every_target_and_estimates_the_whole():
    pairs, rng = some_pairs(50_000), np.random.default_rng(0)
    batch, logits = next(batches(pairs, PackShape(256, 96, 3), 2)), rng.normal(size=50_000)
    samples = [VocabularySampler(pairs, 50_000, 192).sample(batch, rng) for _ in range(20)]
    assert all(set(batch.targets[batch.targets >= 0]) <= set(ids[weights == 0]) for ids, weights in samples)
    estimate = np.mean([np.exp(logits[ids] + weights).sum() for ids, weights in samples])
    assert estimate == pytest.approx(np.exp(logits).sum(), rel=0.03)


def test_a_proposal_is_the_likeliest_paths():
    tree = likeliest_paths(9, [{1: 0.6, 2: 0.35}, {3: 0.7, 4: 0.1}], 5)
    assert tree.paths() == [(), (1,), (1, 3), (2,), (2, 3)] and tree.chances == [1, 0.6, 0.7, 0.35, 0.7]


@pytest.mark.parametrize(("believed", "kept"), [(-9, [0, 1, 2]), (9, [0, 3, 4]), (np.nan, [0, 1, 3])])
def test_the_early_exit_overrules_the_draft_and_keeps_a_tree(believed, kept):
    trees = [likeliest_paths(9, [{1: 0.6, 2: 0.35}, {3: 0.7}], 5), Proposal.chain([7, 2])]
    tokens = np.array([*trees[0].tokens, 7, 2, 0])
    enter, leave = np.array([0, 1, 2, 3, 4, 0, 1, 0]), np.array([5, 3, 3, 5, 5, 2, 2, 0])
    guide = Guide.of(trees, [[3] * 3, [3]], 8, 16)
    logits = np.where((guide.parent[:, None] == 0) & (tokens == 2), believed, 0.0)
    plan = AttentionMetadata(tokens, None, None, enter, enter, leave, None, None, None)
    assert np.flatnonzero(likeliest(logits, plan, guide)).tolist() == [*kept, 5]
