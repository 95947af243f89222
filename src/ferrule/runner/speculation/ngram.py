"""The drafter with no model: it guesses that the text goes on as it did before."""

import sys

from ferrule.protocol.step import Resize
from ferrule.runner.speculation.tree import Guesses, Node, Seat, Tree

LENGTHS = (16, 8, 5, 3, 2, 1)
WINDOW = 2**15  # tokens searched, so that a guess costs no more in a longer context


def _spell(tokens: list[int]) -> str:
    """A character a token, since str.rfind searches far faster than any loop of ours."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class NgramDrafter:
    """It reads a sequence's own tokens only, so no request's speed tells of another's text."""

    def __init__(self, breadth: int) -> None:
        self._breadth = breadth
        self._texts: dict[int, str] = {}

    def admit(self, seat: Seat) -> None:
        self._texts[seat.number] = ""

    def recycle(self, pages: list[int]) -> None:
        pass

    def backlog(self, seat: Seat) -> int:
        return 0

    def catch_up(self, seats: list[Seat], rows: int) -> None:
        pass

    def guess(self, trees: list[Tree]) -> list[Guesses]:
        for seat in (tree.seat for tree in trees):
            self._texts[seat.number] += _spell(seat.tokens[len(self._texts[seat.number]) :])
        return [self._after(tree.seat, node) for tree in trees for node in tree.frontier]

    def resize(self, change: Resize) -> bool:
        return True

    def close(self) -> None:
        pass

    def _after(self, seat: Seat, node: Node) -> Guesses:
        """What followed the latest matches of each length. A longer one is more to be trusted."""
        path: list[int] = []
        while node.parent:
            path.insert(0, node.token)
            node = node.parent
        text = self._texts[seat.number]
        tail = text[-LENGTHS[0] :] + _spell(path)
        guesses: dict[int, float] = {}
        for length in LENGTHS:
            end = len(text) - 1
            for _ in range(self._breadth if length <= len(tail) else 0):
                if (found := text.rfind(tail[-length:], -WINDOW, end)) < 0:
                    break
                confidence = (1 - sum(guesses.values())) * length / (length + 2)
                guesses.setdefault(seat.tokens[found + length], confidence)
                end = found + length - 1
        return list(guesses.items())[: self._breadth]
