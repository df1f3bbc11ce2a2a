import unicodedata

from hipfire_cli.system.console import neutralise


def test_only_tabs_and_line_feeds_survive_of_the_control_characters():
    safe = neutralise("".join(map(chr, range(0x100))))
    assert [character for character in safe if unicodedata.category(character) == "Cc"] == ["\t", "\n"]


def test_text_stays_readable():
    assert neutralise("\x1b[31mé🦙\r\n") == "␛[31mé🦙\n"
