import pytest

from interp.errors import InputError, InterpWarning
from interp.stimuli.ratings import read_ratings


def rated(*values):
    return [{"rater": "a", "item": item, "value": value} for item, value in enumerate(values)]


def test_semicolons_and_decimal_commas_are_read(tmp_path):
    (tmp_path / "r.csv").write_text("Rater;Item;Score;word\n007;NA;4,5;just\n007;b;−1,250;not\n", encoding="utf-8")
    ratings = read_ratings(tmp_path / "r.csv", columns={"value": "score"})
    assert list(ratings) == ["rater", "item", "value", "word"]
    assert ratings.to_numpy().tolist() == [["007", "NA", 4.5, "just"], ["007", "b", -1.25, "not"]]


@pytest.mark.parametrize(
    ("value", "message"), [("1,250", "could be 1.250 or 1250"), ("inf", "not a number"), ("4 pts", "not a number")]
)
def test_an_unclear_number_is_refused(value, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read_ratings(rated(3, value))


def test_missing_values_are_left_out_and_counted():
    with pytest.warns(InterpWarning, match="Left out 2 of 3 .* row 1"):
        assert read_ratings(rated("", 2, "NA"))["value"].tolist() == [2.0]
    with pytest.raises(InputError, match="as in every row"):
        read_ratings(rated("", None))


def test_a_second_rating_of_an_item_is_refused():
    with pytest.raises(InputError, match=r"row 2: .* already rated .* in row 1"):
        read_ratings(rated(1) + rated(2))
