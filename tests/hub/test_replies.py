"""What the hub says when it does not send a file, and the variables that its own client documents."""

import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from hipfire_cli.hub import download
from hipfire_cli.hub.resolve import pull_model
from tests.hub.test_pull import REPO, total  # noqa: F401 - a fixture

pytestmark = pytest.mark.usefixtures("total")


@pytest.fixture
def slept(monkeypatch):
    seconds = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.mark.parametrize("answered_first", [0, 2, 6], ids=["listing", "header", "weights"])
@pytest.mark.parametrize(
    ("refusal", "wait"),
    [
        ((429, {"RateLimit": '"resolvers";r=0;t=75'}), 76),
        ((429, {"RateLimit": '"api";r=9;t=75'}), 0),
        ((503, {"Retry-After": "20"}), 21),
        ((429, {}), 0),
    ],
)
def test_a_busy_hub_is_waited_for_as_long_as_it_asks(hipfire, hub, slept, answered_first, refusal, wait):
    hub.refusals = [None] * answered_first + [refusal]
    outcome = hipfire("pull", REPO)
    assert (outcome.status, slept) == (0, [wait]) and f"busy; trying again in {wait} s" in outcome.err


def test_a_wait_of_hours_is_left_to_the_user(hipfire, hub, slept):
    hub.refusals = [(429, {"Retry-After": "86400"})]
    assert "Try again in 86400 s" in hipfire("pull", REPO).err and slept == []


@pytest.mark.parametrize("answered_first", [0, 2], ids=["listing", "file"])
@pytest.mark.parametrize(
    ("status", "code", "reason", "remedy"),
    [
        (401, "", "Invalid credentials in Authorization header", "Renew or unset HF_TOKEN"),
        (403, "", "Access to this resource is disabled.", ""),
        (403, "GatedRepo", "Your request is awaiting a review.", "Ask for access"),
    ],
)
def test_a_refusal_gives_the_hub_s_reason(hipfire, hub, answered_first, status, code, reason, remedy):
    hub.refusals = [None] * answered_first + [(status, {"X-Error-Code": code, "X-Error-Message": reason})]
    message = hipfire("pull", REPO).err
    assert reason.rstrip(".") in message and remedy in message and "Check the name" not in message


def test_the_timeout_for_metadata_applies(hipfire, hub, monkeypatch):
    class Stalling(list):
        def append(self, request):
            given_up.wait(60)

    given_up, hub.requests = threading.Event(), Stalling()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    message = hipfire("pull", REPO).err
    given_up.set()
    assert "timed out" in message


def test_progress_bars_can_be_turned_off(tmp_path, monkeypatch, reporter, events):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", True)
    pull_model(REPO, tmp_path, reporter)
    assert [type(event) for event in events] == [str]
