import pytest

from scripts.benchmarks.make_workloads import main


def test_the_public_files_give_the_workloads_that_were_measured(test_data, tmp_path):
    spec_bench, gsm8k = test_data / "datasets/spec_bench_question.jsonl", test_data / "datasets/gsm8k_test.jsonl"
    main([f"--spec_bench={spec_bench}", f"--gsm8k={gsm8k}", f"--output={tmp_path}"])
    for name in ("short.jsonl", "long.jsonl", "one_document.jsonl"):
        assert (tmp_path / name).read_bytes() == (test_data / "workloads" / name).read_bytes()


def test_a_wrong_file_is_named(tmp_path):
    sums = tmp_path / "sums.jsonl"
    sums.write_text('{"question": "1 + 1?"}\n')
    with pytest.raises(SystemExit, match="line 1 has no category"):
        main([f"--spec_bench={sums}", f"--gsm8k={sums}", f"--output={tmp_path}"])
