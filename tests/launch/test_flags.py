import re

import pytest
from absl import flags

from launch import flag_sets, generate
from launch.main import run


def parse(*arguments):
    values = flags.FlagValues()
    generate.define_flags(values)
    flag_sets.parse_flags(values, list(arguments))
    return values


def test_dashes_change_in_names_but_never_in_values():
    values = parse("--stop", "---", "--prompt", "-- well-known", "--ignore-eos", "--max-tokens=3", "a-b")
    assert (values.stop, values.prompt, values.max_tokens, values.model) == (["---"], "-- well-known", 3, "a-b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_as_people_write_it(tmp_path, encoding):
    lines = ["--model = m", "# note", "", '--stop="###"', "--max-tokens 8", '--rope_scaling={"factor": 2}', "--chat"]
    (tmp_path / "flags").write_bytes("\r\n".join(lines).encode(encoding))
    values = parse("--flagfile", str(tmp_path / "flags"), "--max_tokens=9")
    assert (values.model, values.stop, values.max_tokens, values.chat) == ("m", ["###"], 9, True)
    assert values.rope_scaling == {"factor": 2}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ('--prompt="END" # or "STOP"', "END"),
        ("--prompt 'a #1 --b'", "a #1 --b"),
        ("--prompt=it's C:\\new", "it's C:\\new"),
        ('--prompt="Say "hi" twice"', 'Say "hi" twice'),
        ('--prompt="Hi," she said', '"Hi," she said'),
        ('--prompt={"a": "b #1"}', '{"a": "b #1"}'),
        ("--prompt ###", "###"),
        ('--prompt=""', ""),
        ("--chat\n\ufeff--prompt=joined", "joined"),
    ],
)
def test_a_value_in_a_flagfile(tmp_path, line, value):
    (tmp_path / "flags").write_text(line)
    assert parse(f"--flagfile={tmp_path / 'flags'}").prompt == value


def test_a_flagfile_that_includes_itself(tmp_path):
    (tmp_path / "flags").write_text(f"--flagfile={tmp_path / 'flags'}")
    with pytest.raises(ValueError, match="includes itself"):
        parse(f"--flagfile={tmp_path / 'flags'}")


def test_a_flagfile_pasted_from_a_shell_script(tmp_path):
    (tmp_path / "flags").write_text("  --Model=m \\\n  --MAX-TOKENS 8 \\\n  --prompt\n  a=b")
    values = parse(f"--flagfile={tmp_path / 'flags'}")
    assert (values.model, values.max_tokens, values.prompt) == ("m", 8, "a=b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max_token=3", "Did you mean"),
        ("--enable-lora", "specstream convert"),
        ("--tensor-parallel-size=0", "tensor_parallel must be"),
        ("seed: 3", "is no flag"),
        ("seed 3", "is no flag"),
        ("--stop=END  # a note", "line of its own"),
        ("--prompt=hi --seed=1", "line of its own"),
        ('--prompt="Be brief" --stop="END"', "line of its own"),
        ('--stop "END" "STOP"', "with one value"),
        ("--stop='END','STOP'", "with one value"),
        ('--stop="END" // or "STOP"', "line of its own"),
        ("--prompt={name} --seed=1", "line of its own"),
        ("--prompt --seed=1", "line of its own"),
        ("--stop # a note", "line of its own"),
        ("--max_tokens=many", "max_tokens must be"),
        ("--chat=perhaps", "perhaps"),
        ("--response_format=" + "[" * 3000, "response_format must be"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_of_a_flagfile_is_named(tmp_path, capsys, line, message):
    (tmp_path / "flags").write_text(f"--model=m\n\n{line}")
    assert run(["generate", f"--flagfile={tmp_path / 'flags'}"]) == 2
    assert re.search(f"flags, line 3: .*{message}", capsys.readouterr().err)
