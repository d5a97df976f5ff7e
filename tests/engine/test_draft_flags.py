import pytest

from refllm.api.drafting import Drafting
from refllm.cli.draft_flags import add_draft_arguments, drafting
from refllm.cli.parser import Parser
from refllm.errors import InvalidInputError


def parse(line):
    parser = Parser()
    add_draft_arguments(parser)
    return drafting(parser.parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("", {}),
        ("--spec-default", {"ngram": True}),
        ("--spec-type none", {}),
        ("-md d --spec-default --spec-type none", {}),
        ("--spec-type ngram-mod --spec-ngram-mod-n-match 24", {"ngram": True, "ngram_shortest": 24}),
        ("--spec_type NGRAM-simple --spec-ngram-simple-size-m 9", {"ngram": True, "ngram_max_tokens": 9}),
        ("--spec-type ngram-map-k --spec-ngram-map-k-size-n 8", {"ngram": True, "ngram_shortest": 8}),
        ("--spec-type draft-mtp --spec-draft-n-max 3", {"mtp": True, "max_tokens": 3}),
        ("--spec-type draft-simple --spec-type none", {}),
        ("--spec-type ngram-simple,draft-dspark -md d", {"ngram": True, "model": "d"}),
        (
            "-md d --draft-max 5 --spec-draft-n-min 2 --draft-p-min 0.5",
            {"model": "d", "max_tokens": 5, "min_tokens": 2, "min_probability": 0.5},
        ),
    ],
)
def test_flags_become_options(line, fields):
    assert parse(line) == Drafting(**fields)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--spec-type draft-simple", "-md"),
        ("--spec-default --spec-ngram-simple-size-n 0", "at least 1"),
        ("-md d --spec-draft-n-max -1", "longest draft"),
        ("-md d --spec-draft-p-min 2", "at most 1"),
    ],
)
def test_bad_values_are_refused(line, message):
    with pytest.raises(InvalidInputError, match=message):
        parse(line)


def test_a_flag_for_a_drafter_that_is_off_is_named(caplog):
    parse("-md d --spec-default --draft-max 4 --spec-ngram-simple-size-n 4")
    assert not caplog.messages
    parse("--spec-default --draft-max 4"), parse("-md d --spec-ngram-simple-size-n 4")
    assert caplog.messages == [
        "no effect without a draft model (-md): --spec-draft-n-max",
        "no effect without --spec-type ngram-simple: --spec-ngram-simple-size-n",
    ]


def test_another_kind_of_drafter_is_refused_by_name(capsys):
    with pytest.raises(SystemExit):
        parse("--spec-type draft-eagle3")
    assert "'draft-eagle3' is not supported" in capsys.readouterr().err
