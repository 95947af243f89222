"""What the n-gram drafter guesses."""

from ferrule.protocol.request import Request
from ferrule.protocol.step import Admit
from ferrule.runner.speculation.ngram import NgramDrafter
from ferrule.runner.speculation.tree import Node, Seat, Tree


def guesses(tokens, path=(), breadth=4):
    drafter, seat = NgramDrafter(breadth), Seat(Admit(0, Request(tokens, 9), 0, [], 0))
    drafter.admit(seat)
    tree = Tree(seat, 9)
    for token in path:
        tree.frontier = [Node(token, tree.frontier[0])]
    (found,) = drafter.guess([tree])
    assert sum(confidence for _, confidence in found) < 1
    return [token for token, _ in found]


def test_the_longest_match_comes_first_and_then_the_latest():
    tokens = [1, 2, 3, 10, 2, 3, 11, 3, 12, 3, 13, 1, 2, 3]

    assert guesses(tokens) == [10, 11, 13, 12]
    assert guesses(tokens, breadth=1) == [10]


def test_a_guessed_path_counts_as_text():
    assert guesses([5, 6, 7, 8, 7, 9, 5], path=[6, 7]) == [8, 9]


def test_a_new_token_gives_no_guess():
    assert guesses([1, 2, 3]) == guesses([7]) == []


def test_any_token_id_will_do():
    assert guesses([0xD800, 2_000_000, 0, 0xD800]) == [2_000_000]
