"""The n-gram proposer: it drafts what followed earlier matches of the newest tokens."""

import sys

from ferrule.runner.speculation.tree import DraftState, DraftTokens, Node, Tree

LENGTHS = (1, 2, 3, 4, 6, 8, 16)
WINDOW = 2**15  # tokens searched, so that drafting costs no more in a longer context
VOTERS = 6  # of the longest matches, the latest so many are counted
# The odds against a match are about ODDS / length ** power. A model copies its prompt more
# faithfully than its own output. These fit SmolLM2's answers; the policy corrects them as it runs.
ODDS, PROMPT_POWER, OUTPUT_POWER = 2.4, 1.5, 0.9


def _as_text(tokens: list[int]) -> str:
    """A character a token, since str.rfind searches far faster than any loop of ours."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def _longest_match(text: str, tail: str) -> tuple[int, int]:
    """Its length, or 0, and where its latest occurrence ends. A token must follow that."""
    longest, end = 0, len(text) - 1
    for length in LENGTHS:
        # A longer match is also a shorter one, so all the searches make one pass over the text.
        if length > len(tail) or (found := text.rfind(tail[-length:], -WINDOW, end)) < 0:
            break
        longest, end = length, found + length
    return longest, end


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
            if new := state.tokens[len(self._texts[state.req_index]) :]:
                self._texts[state.req_index] += _as_text(new)
        return [self._after(tree.state, node) for tree in trees for node in tree.frontier]

    def _after(self, state: DraftState, node: Node) -> DraftTokens:
        """What followed the longest matches, with Witten-Bell estimates of its chances."""
        path: list[int] = []
        while node.parent:
            path.append(node.token)
            node = node.parent
        text = self._texts[state.req_index]
        tail = text[-LENGTHS[-1] :] + _as_text(path[::-1])
        length, end = _longest_match(text, tail)
        if not length:
            return []
        power = PROMPT_POWER if end < len(state.request.prompt) else OUTPUT_POWER
        votes: dict[int, int] = {}
        for _ in range(VOTERS):
            votes[state.tokens[end]] = votes.get(state.tokens[end], 0) + 1
            if (found := text.rfind(tail[-length:], -WINDOW, end - 1)) < 0:
                break
            end = found + length
        total = sum(votes.values()) + len(votes) * ODDS / length**power
        best = sorted(votes, key=votes.__getitem__, reverse=True)[: self._top_k]
        return [(token, votes[token] / total) for token in best]
