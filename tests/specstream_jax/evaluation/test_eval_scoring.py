import pytest

from specstream_jax.evaluation import files
from specstream_jax.evaluation.datasets import DATASETS
from specstream_jax.evaluation.scoring import score_gsm8k, score_longbench, score_mrcr, without_thinking


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3 + 4 = 7, so she has 7.", "7"),
        ("It costs $1,250.00.", "1250"),
        ("The change is -$10", "-10"),
        ("It falls to \N{MINUS SIGN}3 degrees", "-3"),
        ("Days 3-5", "5"),
        ("The sizes are 4,5,6", "6"),
        ("#### 18\nThat took 2 steps.", "18"),
        ("#### Step 1\nThat makes 12.", "12"),
        ("#### 1. Count them\nThat makes 12.", "12"),
        (r"So \boxed{\$70{,}000} in 2 years", "70000"),
        (r"\boxed{70,\!000}", "70000"),
        (r"\boxed{70\,000}", "70000"),
        (r"\boxed{\frac{3}{4}}", "0.75"),
        (r"\boxed{-2\dfrac{1}{2}} in 3", "-2.5"),
        ("About .5", "0.5"),
    ],
)
def test_gsm8k_finds_the_final_number(reply, number):
    assert score_gsm8k(reply, number) == {"accuracy": 1}
    assert score_gsm8k(reply, number + "1") == {"accuracy": 0}


def test_a_reply_without_a_number_is_wrong():
    assert score_gsm8k("I cannot tell.", "0") == score_gsm8k(r"\boxed{}", "0") == {"accuracy": 0}


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("The correct answer is (B).", 1),
        ("The correct answer is **B**", 1),
        ("The correct answer is A? No. The correct answer is (B)", 1),
        ("The correct answer is (C)", 0),
        ("B", 0),
    ],
)
def test_longbench_follows_the_published_rule(reply, right):
    assert score_longbench(reply, "B") == {"accuracy": right}


def test_mrcr_gives_both_scores():
    assert score_mrcr("x9Zred fox", "x9Zred fox", "x9Z") == {"token_f1": 1, "match_ratio": 1}
    assert score_mrcr("red fox", "x9Zred fox", "x9Z") == {"token_f1": 1, "match_ratio": 0}
    # One word of three and two is shared; so are 4 characters of 11 and 7.
    assert score_mrcr("x9Zred red hen", "x9Zred fox", "x9Z") == pytest.approx({"token_f1": 0.4, "match_ratio": 8 / 18})
    assert score_mrcr("", "x9Z", "x9Z") == {"token_f1": 0, "match_ratio": 0}


def test_thoughts_are_not_scored():
    assert without_thinking("<think>9?</think>\n\n8") == "8"
    assert without_thinking("<think>9, or") == ""
    assert without_thinking("9, or", opened=True) == ""
    assert without_thinking("9?</think>8", opened=True) == "8"
    assert without_thinking(" 8") == " 8"


def test_every_published_gsm8k_solution_scores_as_right(test_data):
    dataset, path = DATASETS["gsm8k"], test_data / "datasets/gsm8k_test.jsonl"
    questions = list(files.read_questions(dataset, [path], dataset.template))
    solutions = [record["answer"] for _, record in files.json_records(path)]
    assert len(questions) == 1319
    for question, solution in zip(questions, solutions, strict=True):
        assert question.expected == (solution.split("#### ")[1].replace(",", ""),)
        assert dataset.score(solution, *question.expected) == {"accuracy": 1}


def test_the_published_longbench_prompt_is_a_template(test_data):
    DATASETS["longbench_v2"].check_template((test_data / "datasets/longbench_v2_0shot.txt").read_text())
