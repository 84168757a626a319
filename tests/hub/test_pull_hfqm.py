"""Repositories of HFQM files."""

import pytest
from test_pull import REPOSITORY, hub, named, user  # noqa: F401

FILES = ["m.mq4-xts", "m.mq4", "m.mq4-xt", "m.mq4-pro", "m-dflash-mq4.hfq", "m.mq6", "m.mq4.bin"]


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        (FILES, "", "m.mq4-xts"),
        (FILES[1:], "", "m.mq4"),
        (FILES[2:], "", "m.mq4-xt"),
        (["m.mq4", "m-dflash.mq4"], "", "m.mq4"),
        (["only.hfq", "README.md"], "", "only.hfq"),
        (FILES, ":m.mq4", "m.mq4"),
        (FILES, ":mq4-pro", "m.mq4-pro"),
        (FILES, ":m-dflash-mq4.hfq", "m-dflash-mq4.hfq"),
    ],
)
def test_the_choice_of_a_file(hub, user, files, suffix, expected):  # noqa: F811
    hub.files = named(files)
    path = user.pull(REPOSITORY + suffix)
    assert hub.downloads() == [expected] and path.name == expected
    assert user.pull(REPOSITORY + suffix, HF_HUB_OFFLINE="1") == path


def test_a_mix_that_does_not_load_is_not_fetched(hub, user):  # noqa: F811
    hub.files = named(FILES)
    assert "MQ4-XTS, m-dflash-mq4.hfq" in user.failure(REPOSITORY + ":m.mq6")
    assert hub.downloads() == []
