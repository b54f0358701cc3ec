import pytest

from stitch.ir.naming import Numbering, identifier


@pytest.mark.parametrize(
    ("wish", "expected"), [("layers.0/fc", "layers_0_fc"), ("0.bias", "n0_bias"), ("é", "value")]
)
def test_any_wish_gives_an_identifier(wish, expected):
    assert identifier(wish, "value") == expected


def test_numbering_skips_taken_names_and_never_searches_them_again():
    numbering, taken, asked = Numbering(), ["add_3"], []

    def is_taken(name):
        asked.append(name)
        return name in taken

    for _ in range(100):
        taken.append(numbering.free("add", is_taken))
    assert taken[1:5] == ["add", "add_2", "add_4", "add_5"]
    assert len(set(taken)) == 101
    assert len(asked) == 200
