from tests.fuzz import parsers


def test_random_replies_requests_and_headers_are_read_or_refused():
    outcomes = list(parsers.run(range(200)))
    assert len(outcomes) == 200 and [outcome for outcome in outcomes if outcome[2]] == []
