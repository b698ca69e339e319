from support.public_surface import RELEASED, surface


def test_nothing_that_was_released_has_gone():
    assert sorted(set(RELEASED.read_text().splitlines()) - surface()) == []


def test_every_public_name_is_on_the_list():
    unlisted = sorted(surface() - set(RELEASED.read_text().splitlines()))
    assert unlisted == [], "if these are meant to be public, run tests/support/public_surface.py"
