import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.errors import InvalidInputError
from refllm.text import TextStream


def test_a_character_waits_for_its_last_byte():
    stream = TextStream()
    assert [stream.feed(bytes([byte])) for byte in "🦙歪".encode()] == ["", "", "", "🦙", "", "", "歪"]


def test_ending_inside_a_character_drops_it_and_a_stray_byte_is_replaced():
    stream = TextStream()
    assert stream.feed(b"a\xffb\xf0\x9f") + stream.finish() == "a\ufffdb"


def test_no_part_of_a_stop_string_is_sent():
    stream = TextStream(["K L M", "Z"])
    assert [stream.feed(piece) for piece in (b"J K", b" L", b" M N", b"O")] == ["J ", "", "", ""]
    assert (stream.stopped_by, stream.finish()) == ("K L M", "")


def test_a_false_start_is_released():
    stream = TextStream("abc")
    assert [stream.feed(b"xab"), stream.feed(b"a"), stream.finish()] == ["x", "ab", "a"]
    assert stream.stopped_by is None


@settings(max_examples=300)
@given(st.lists(st.text("aé", max_size=3)), st.lists(st.text("aé", max_size=4), max_size=3))
def test_where_tokens_end_makes_no_difference(pieces, stops):
    text, stream = "".join(pieces), TextStream(stops)
    sent = "".join(stream.feed(piece.encode()) for piece in pieces) + stream.finish()
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            assert stream.stopped_by == max(hits, key=len) and sent + stream.stopped_by == text[:end]
            return
    assert (sent, stream.stopped_by) == (text, None)


def test_a_stop_that_is_not_text_is_refused():
    with pytest.raises(InvalidInputError, match="stop"):
        TextStream([1])
