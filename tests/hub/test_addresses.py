"""Revisions, `hf://` addresses and pasted URLs."""

from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.hub.test_convert import files  # noqa: F401 - a fixture
from tests.hub.test_list_and_rm import cached_repositories, listed, removed
from tests.hub.test_pull import FIRST, LAST, REPO, total  # noqa: F401 - a fixture

Q4, OLD = "m-Q4_K_M.gguf", "a" * 40
PAGE = f"https://huggingface.co/{REPO}"


@pytest.fixture(autouse=True)
def old(hub, upload, total):  # noqa: F811
    files = {Q4: upload[Q4][:-1] + b"\1"}  # noqa: F811
    hub.revisions = dict.fromkeys(("v1", "refs/pr/3", "fix/rope"), (OLD, files))
    return files[Q4]


def path_of(hipfire, name):
    return Path(hipfire("show", name, "--json").json["files"][0])


@pytest.mark.parametrize(
    ("name", "commit", "file"),
    [
        (f"{REPO}@v1", "a", Q4),
        (f"{REPO}@{OLD}:Q4_K_M", "a", Q4),
        (f"{REPO}@{OLD[:7]}", "a", Q4),
        (f"{REPO}@refs/pr/3", "a", Q4),
        (f"{REPO}@fix%2Frope", "a", Q4),
        (f"{REPO}@main", "1", FIRST),
        (f"hf://{REPO}:Q4_K_M", "1", Q4),
        (f"hf://{REPO}/{Q4}", "1", Q4),
        (f"hf://models/{REPO}@v1/{Q4}", "a", Q4),
        (f"{PAGE}/", "1", FIRST),
        (f"{PAGE}/blob/main/{LAST}", "1", FIRST),
        (f"{PAGE}/tree/main/Q8_0", "1", FIRST),
        (f"{PAGE}/resolve/main/{Q4}?download=true", "1", Q4),
        (f"hf.co/{REPO}/resolve/refs%2Fpr%2F3/{Q4}", "a", Q4),
    ],
)
def test_each_form_runs_is_found_again_offline_and_is_removed(hipfire, hub, name, commit, file):
    assert hipfire("run", "-m", name, "-n", 1, "-c", 64, "--raw", "abc").status == 0
    hub.requests.clear()
    path = path_of(hipfire, name)
    assert Path(path).match(f"{commit * 40}/{file}") and hub.requests == []
    (row,) = (row for row in listed(hipfire).values() if row["repository"])
    assert path_of(hipfire, row["name"]) == path
    assert removed(hipfire, name) == (row["bytes"], 0) and cached_repositories() == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{REPO}@v9", "Invalid rev id"),
        (f"{REPO}@..%2F..%2Fx", "no such file"),
        (f"{PAGE}/blob/main/absent.gguf", "has no GGUF model at absent.gguf"),
        (f"hf://datasets/{REPO}/{Q4}", "not the address of a model"),
        (f"https://example.invalid/{REPO}/{Q4}", "not the address of a model"),
    ],
)
def test_mistakes_fetch_nothing(hipfire, hub, name, message):
    assert message in hipfire("run", "-m", name, "hi").err and hub.downloads == []


def test_a_revision_and_main_leave_each_other_alone(hipfire, hub, upload, old):
    name, pinned = f"{REPO}:Q4_K_M", f"{REPO}@v1:Q4_K_M"
    hipfire("pull", pinned)
    assert "is not downloaded" in hipfire("show", name).err
    assert Path(hf_hub_download(REPO, Q4, revision="v1", local_files_only=True)).read_bytes() == old
    for digit in "12":
        hub.commit, upload[Q4] = digit * 40, upload[Q4][:-1] + digit.encode()
        assert hipfire("pull", name).status == hipfire("pull", pinned).status == 0
        assert [path_of(hipfire, each).read_bytes() for each in (name, pinned)] == [upload[Q4], old]
    assert removed(hipfire, pinned) == (len(old), 0) and list(listed(hipfire))[1:] == [name]


def test_a_file_that_two_revisions_want_goes_with_the_second(hipfire, hub, upload):
    name, pinned = f"{REPO}:Q4_K_M", f"{REPO}@{hub.commit}:Q4_K_M"
    size = hipfire("pull", name, "--json").json["bytes"]
    assert (hipfire("pull", pinned).status, hub.bytes_sent) == (0, size)
    assert [removed(hipfire, each) for each in (name, pinned)] == [(0, 0), (size, 0)]


def test_a_checkpoint_is_converted_for_each_revision(hipfire, hub, files):  # noqa: F811
    hub.revisions = {"v/1": (OLD, files | {"tokenizer_config.json": b'{"chat_template": "old"}'})}
    names = "owner/dense:Q8_0", "owner/dense@v%2F1:Q8_0"
    assert [hipfire("pull", name).status for name in names] == [0, 0]
    shown = [hipfire("show", name, "--json").json["metadata"]["tokenizer.chat_template"] for name in names]
    assert shown == ["hello", "old"] and tuple(listed(hipfire))[1:] == names
    assert hipfire("rm", *names).status == 0 and cached_repositories() == []


def test_the_url_of_a_mirror_is_taken_only_if_it_is_the_endpoint(hipfire):
    assert hipfire("pull", f"{constants.ENDPOINT}/{REPO}/resolve/main/{Q4}").status == 0
