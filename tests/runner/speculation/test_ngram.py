"""What the n-gram proposer drafts."""

from ferrule.protocol.request import Request
from ferrule.protocol.step import NewSequence
from ferrule.runner.speculation.ngram import NgramProposer
from ferrule.runner.speculation.tree import DraftState, Node, Tree


def draft_tokens(tokens, path=(), top_k=4):
    proposer, state = (
        NgramProposer(top_k),
        DraftState(NewSequence(0, Request(tokens, 9), 0, [], 0)),
    )
    proposer.admit(state)
    tree = Tree(state, 9)
    for token in path:
        tree.frontier = [Node(token, tree.frontier[0])]
    (found,) = proposer.propose([tree])
    assert sum(confidence for _, confidence in found) < 1
    return [token for token, _ in found]


def test_only_the_longest_matches_count():
    assert draft_tokens([1, 2, 3, 10, 2, 3, 11, 3, 12, 3, 13, 1, 2, 3]) == [10]


def test_the_most_frequent_token_comes_first_and_then_the_latest():
    tokens = [3, 10, 3, 10, 3, 11, 3, 12, 3]

    assert draft_tokens(tokens) == [10, 12, 11]
    assert draft_tokens(tokens, top_k=1) == [10]


def test_a_drafted_path_counts_as_text():
    assert draft_tokens([5, 6, 7, 8, 7, 9, 5], path=[6, 7]) == [8]


def test_a_new_token_gives_no_draft_token():
    assert draft_tokens([1, 2, 3]) == draft_tokens([7]) == []


def test_any_token_id_will_do():
    assert draft_tokens([0xD800, 2_000_000, 0, 0xD800]) == [2_000_000]
