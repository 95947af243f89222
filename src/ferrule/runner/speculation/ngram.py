"""The n-gram proposer: it drafts what followed earlier matches of the newest tokens."""

import sys

from ferrule.runner.speculation.tree import DraftState, DraftTokens, Node, Tree

LENGTHS = (16, 8, 5, 3, 2, 1)
WINDOW = 2**15  # tokens searched, so that drafting costs no more in a longer context


def _as_text(tokens: list[int]) -> str:
    """A character a token, since str.rfind searches far faster than any loop of ours."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class NgramProposer:
    """It reads a sequence's own tokens only, so no request's speed tells of another's text."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self._texts: dict[int, str] = {}

    def admit(self, state: DraftState) -> None:
        self._texts[state.req_index] = ""

    def recycle(self, pages: list[int]) -> None:
        pass

    def backlog(self, state: DraftState) -> int:
        return 0

    def catch_up(self, states: list[DraftState], rows: int) -> None:
        pass

    def propose(self, trees: list[Tree]) -> list[DraftTokens]:
        for state in (tree.state for tree in trees):
            known = len(self._texts[state.req_index])
            self._texts[state.req_index] += _as_text(state.tokens[known:])
        return [self._after(tree.state, node) for tree in trees for node in tree.frontier]

    def _after(self, state: DraftState, node: Node) -> DraftTokens:
        """What followed the latest matches of each length. A longer one is more to be trusted."""
        path: list[int] = []
        while node.parent:
            path.insert(0, node.token)
            node = node.parent
        text = self._texts[state.req_index]
        tail = text[-LENGTHS[0] :] + _as_text(path)
        draft_tokens: dict[int, float] = {}
        for length in LENGTHS:
            end = len(text) - 1
            for _ in range(self._top_k if length <= len(tail) else 0):
                if (found := text.rfind(tail[-length:], -WINDOW, end)) < 0:
                    break
                confidence = (1 - sum(draft_tokens.values())) * length / (length + 2)
                draft_tokens.setdefault(state.tokens[found + length], confidence)
                end = found + length - 1
        return list(draft_tokens.items())[: self._top_k]
