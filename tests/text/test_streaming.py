"""The detokenizer and stop strings."""

import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.text.detokenizer import Detokenizer
from ferrule.text.stop import StopStrings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def stream(tokenizer, ids, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@seeded
@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 50_000)), skip=st.booleans())
def test_any_tokens_stream_to_the_whole_decode(tokenizer, ids, skip):
    assert "".join(stream(tokenizer, ids, skip_special_tokens=skip)) == tokenizer.decode(ids, skip)


@seeded
@given(text=st.text(st.characters(codec="utf-8", min_codepoint=32, exclude_characters="▁")))
def test_no_character_is_split(sentencepiece, text):
    assert "".join(stream(sentencepiece, sentencepiece.encode(f"a{text}"))) == f"a{text}"


@seeded
@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 49_151)))
def test_byte_level_decoding_matches_the_library_on_invalid_bytes_too(byte_level, ids):
    assert byte_level.decode(ids) == byte_level.backend.decode(ids)


def test_bytes_that_never_complete_are_replaced_without_piling_up(sentencepiece):
    lead, trail = sentencepiece.token_id("<0xF0>"), sentencepiece.token_id("<0x9F>")
    assert stream(sentencepiece, [lead] * 100) == ["", *["\ufffd"] * 100]
    assert stream(sentencepiece, [trail] * 100) == [*["\ufffd"] * 100, ""]
    assert stream(sentencepiece, [lead, trail]) == ["", "", "\ufffd"]


def test_a_space_after_the_prompt_is_kept(sentencepiece):
    start, hello, word = sentencepiece.encode("hello weather")
    assert stream(sentencepiece, [word], prompt=[start, hello]) == [" weather", ""]
    assert stream(sentencepiece, [hello, word], prompt=[start]) == ["hello", " weather", ""]


def test_markup_survives_skipping(sentencepiece):
    ids = sentencepiece.encode("a[ARGS]<think></s>")
    keep = frozenset([sentencepiece.token_id("[ARGS]")])
    assert "".join(stream(sentencepiece, ids)) == "a<think>"
    assert "".join(stream(sentencepiece, ids, keep=keep)) == "a[ARGS]<think>"


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            return end, max(found, key=len)
    return len(text), None


@settings(seeded, max_examples=1000)
@given(
    chunks=st.lists(st.text("ab.", max_size=5)),
    stops=st.lists(st.text("ab.", max_size=5), max_size=4),
    no_stop_trim=st.booleans(),
)
def test_the_first_stop_to_end_wins_however_the_text_is_cut(chunks, stops, no_stop_trim):
    matcher, seen, sent = StopStrings(stops, no_stop_trim), "", ""
    for chunk in chunks:
        seen, sent = seen + chunk, sent + matcher.push(chunk)
        if matcher.matched is None and seen != sent:  # nothing is held back without a reason
            assert any(stop.startswith(seen[len(sent) :]) for stop in stops)
    end, stop = first_stop(seen, stops)
    assert matcher.matched == stop
    assert sent + matcher.flush() == seen[: end if no_stop_trim else end - len(stop or "")]


def test_a_stop_inside_a_longer_one_wins():
    matcher = StopStrings(["abcd", "bc"])
    assert (matcher.push("xabcd"), matcher.matched) == ("xa", "bc")


def test_text_that_nearly_makes_every_stop_is_not_walked_again_for_each_token():
    matcher, calls = StopStrings(["a" * 1000 + str(n) for n in range(32)]), []
    matcher.push("a" * 1000)
    sys.setprofile(lambda *event: calls.append(event))
    try:
        sent = matcher.push("a")
    finally:
        sys.setprofile(None)
    assert sent == "a"
    assert len(calls) < 1000  # of the order of the stops, not of stops times characters
