from hypothesis import given
from hypothesis import strategies as st

from specstream_jax.core.proposal import Node
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.drafting import SuffixDrafter
from specstream_jax.drafting.candidates import Candidate, as_proposal
from specstream_jax.drafting.suffix import Text

texts = st.lists(st.integers(0, 2), min_size=1, max_size=40)


def guess(tokens, width, ahead=()):
    drafter, request = SuffixDrafter(), Request(tokens, SamplingParams(), 10**6)
    drafter.open(request)
    return drafter.propose_from([Node(request, ahead)], [width], branching=False)[0].tokens


@given(texts, st.lists(st.integers(0, 3), max_size=6), st.integers(1, 40), st.sampled_from([0, 255, 0xD7FF, 0xDBFE]))
def test_the_match_is_the_longest_and_earliest_that_a_plain_search_finds(text, ahead, prompt_length, first_id):
    """Some of the ids are those of surrogates, which must not pair up."""
    text, ahead = ([first_id + token for token in part] for part in (text, ahead))
    searched, whole = Text(text[:prompt_length]), text + ahead
    for token in text[prompt_length:]:
        searched.append(token)
    ends = range(min(len(text), len(whole) - 1) + 1)
    found = [(n, -end) for end in ends for n in range(end + 1) if whole[end - n : end] == whole[len(whole) - n :]]
    length, end = searched.match_after(ahead)
    assert (length, -end) == max(found)


def test_it_copies_what_followed_the_longest_match():
    assert guess([7, 3, 9, 9, 1, 2, 3, 4, 5, 6, 8, 1, 2, 3], 4) == [3, 4, 5, 6]
    assert guess([1, 2, 3, 4, 5, 6, 8, 1], 3, ahead=[2, 3]) == [3, 4, 5]


def test_a_repetition_goes_on_past_the_end_of_the_text():
    assert guess([5, 6] * 8, 6) == [6, 5, 6, 5, 6, 5]


def test_without_a_match_it_proposes_nothing():
    assert guess([1, 2, 3], 8) == [3]


def test_a_copy_and_a_models_tree_merge_by_chance():
    root = Candidate(())
    root.add_chain([(5, 0.8), (6, 0.8), (7, 0.8)])
    root.add_children({1: 0.8, 5: 0.1, 2: 0.1})
    assert as_proposal([0], root.best(5, branching=True))[:2] == ([0, 5, 6, 7, 1], [-1, 0, 1, 2, 0])
    assert as_proposal([0], root.best(5, branching=False)).tokens == [0, 5, 6, 7]
