"""Mining in German, Chinese and Japanese, and by a word's place. A language model wrote all of the texts."""

import sys
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import interp
from interp.cli import app
from interp.errors import InputError
from interp.stimuli import segmentation
from interp.stimuli.corpora import read_corpus
from interp.stimuli.segmentation import find_word, place_in_sentence, word_spans
from interp.stimuli.spacing import detokenise
from interp.stimuli.word_edits import delete

CORPORA = Path(__file__).parent / "corpora"
# How many utterances of each corpus have the particle as a word, and a follow-up. To jieba, 只用 is one word.
PARTICLES = {
    "de": {"nur": 4, "auch": 4, "doch": 3, "ja": 3},
    "zh": {"只": 2, "也": 2, "就": 2, "都": 3, "才": 2},
    "ja": {"だけ": 2, "も": 4, "しか": 2},
}


def mined(language, **options):
    return interp.mine(CORPORA / f"{language}.txt", list(PARTICLES[language]), language=language, **options)


def without_each(text, part):
    return {text[:at] + text[at + len(part) :] for at in range(len(text)) if text.startswith(part, at)}


@pytest.mark.parametrize("language", PARTICLES)
def test_each_pair_differs_in_the_word_alone(language):
    pairs = mined(language)
    assert Counter(pair.extra["word"] for pair in pairs) == PARTICLES[language]
    for pair in pairs:
        word = pair.extra["word"]
        assert f" {pair.clean} __eou__ {pair.followup} " in (CORPORA / f"{language}.txt").read_text("utf-8")
        if language == "de":
            with_its_marks = [f" {word}", f", {word}", f"{word} ", f"{word}, ", f"{word}. "]
            assert any(pair.corrupt.lower() in without_each(pair.clean.lower(), part) for part in with_its_marks)
        else:
            assert pair.corrupt in without_each(pair.clean, word)


@pytest.mark.parametrize(
    ("language", "word", "text"),
    [
        ("de", "nur", "Die Schnur ist im Nur-Lese-Modus."),
        ("zh", "只", "只要你来，我只是问问。"),
        ("zh", "都", "首都不是成都。"),
        ("zh", "才", "你剛才說什麼？"),
        ("ja", "も", "もう雨が降っても、読んでも、きのうもらったものはとてもいい。"),
        ("ja", "しか", "しかし、たしかにそうだ。"),
        ("ja", "だけ", "そうだけど、できるだけ来て。"),
    ],
)
def test_a_word_is_not_found_inside_another(language, word, text):
    assert word in text and find_word(text, word, language) == []


def test_matches_inside_longer_words_are_counted():
    assert interp.mine(CORPORA / "zh.txt", "只", language="zh-Hans").left_out == {"only inside a longer word": 3}
    assert interp.mine(CORPORA / "zh.txt", "只用=用", language="zh")[0].corrupt.startswith("我用 iPhone")


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("zh", "𠮷|也|喝|café|花|了|3.5|元"),
        ("ja", "私|も|パン|だけ|食べました"),
        ("ja", unicodedata.normalize("NFD", "私|も|パン|だけ|食べました")),
    ],
)
def test_words_keep_their_endings_digits_and_accents(language, words):
    text = " 😀" + words.replace("|", "") + "。"
    assert [text[start:end] for start, end in word_spans(text, language)] == words.split("|")


@pytest.mark.parametrize(
    ("language", "word", "text", "expected"),
    [
        ("de", "nur", "Gut. Nur über Nacht.", "Gut. Über Nacht."),
        ("de", "nur", "Ich kaufe nur Äpfel.", "Ich kaufe Äpfel."),
        ("de", "nur", "Wir nehmen z. B. nur, was reif ist.", "Wir nehmen z. B., was reif ist."),
        ("de", "mai", "Am 3. Mai kommt er.", "Am 3. kommt er."),
        ("de", "stock", "Im 2. Stock wohnt er.", "Im 2. wohnt er."),
        ("de", "meier", "Frag Dr. Meier danach.", "Frag Dr. danach."),
        ("de", "auch", "Obst usw. auch.", "Obst usw."),
        ("de", "evtl", "Er kommt evtl. morgen.", "Er kommt morgen."),
        ("de", "auch", "„Ich komme auch“, sagte sie.", "„Ich komme“, sagte sie."),
        ("de", "nur", "Sie rief: »Komm. Nur du fehlst!«", "Sie rief: »Komm. Du fehlst!«"),
        ("de", "doch", "Sie rief: „Komm. Doch.“", "Sie rief: „Komm.“"),
        ("de", "nur", "Merke: Nur wer fragt, lernt.", "Merke: Wer fragt, lernt."),
        ("de", "ja", "Ich glaube, ja, dass er kommt.", "Ich glaube, dass er kommt."),
        ("de", "ja", "passt schon. ja, bis dann", "passt schon. bis dann"),
        ("de", "nur", "Hallo\nNur kurz: wann?", "Hallo\nKurz: wann?"),
        ("zh", "就", "好，就“这个”吧。", "好，“这个”吧。"),
        ("fr", "aussi", "Tu viens aussi ?", "Tu viens ?"),
        ("zh", "其实", "其实，我也去。", "我也去。"),
        ("zh", "其实", "我，其实，不想去。", "我，不想去。"),
        ("zh", "其实", "他说：“其实，我不去。”", "他说：“我不去。”"),
        ("zh", "其实", "我不想去，其实。", "我不想去。"),
        ("zh", "对", "好。对！走吧。", "好。走吧。"),
        ("zh", "也", "我（也）去。", "我去。"),
        ("zh", "也", "好的 也行", "好的 行"),
        ("zh", "也", "iPhone也OK", "iPhone OK"),
        ("zh", "ok", "我觉得 OK 啊", "我觉得啊"),
        ("ja", "でも", "はい。でも、高いです。", "はい。高いです。"),
        ("ja", "だけ", "水「だけ」飲む。", "水飲む。"),
        ("ja", "も", "「私も」と言った。", "「私」と言った。"),
    ],
)
def test_a_deletion_leaves_well_formed_text(language, word, text, expected):
    [span] = find_word(text, word, language)
    assert delete(text, span, language) == expected


@pytest.mark.parametrize(
    ("language", "word", "text", "expected"),
    [
        ("de", "nur=auch", "Gut. Nur du kommst.", "Gut. Auch du kommst."),
        ("de", "Obst=das", "Nimm z. B. Obst mit.", "Nimm z. B. das mit."),
        ("de", "das=Obst", "Nimm das mit.", "Nimm Obst mit."),
        ("zh", "也＝都", "我们也去。", "我们都去。"),
        ("ja", "も=は", "子どもも来ます。", "子どもは来ます。"),
    ],
)
def test_a_substitute_takes_a_capital_only_from_the_sentence(language, word, text, expected):
    assert interp.mine([[text, "Ok."]], word, language=language)[0].corrupt == expected


@pytest.mark.parametrize(
    ("language", "word", "text", "place"),
    [
        (None, "just", "Fine. Just go.", "first"),
        ("en", "too", "I met Mr. Lee, too. He left.", "last"),
        ("en", "lee", "I met Mr. Lee there.", "middle"),
        ("en", "she", '"Why?" she asked.', "middle"),
        ("de", "nur", "Wir nehmen z. B. nur Obst.", "middle"),
        ("de", "nur", "Er kommt am 3. nur kurz.", "middle"),
        ("de", "nur", "Das gilt bspw. nur hier.", "middle"),
        ("de", "stock", "Er wohnt im\u00a02.\u00a0Stock links.", "middle"),
        ("de", "auch", "Auch Dr. Meier kommt.", "first"),
        ("de", "auch", "Er sagte: „Ich auch. Gut so.“", "last"),
        ("de", "doch", "Nein? Doch! Komm.", "alone"),
        ("zh", "都", "好。都去吧！", "first"),
        ("zh", "吧", "他说：“走吧。我也去。”", "last"),
        ("ja", "も", "私も！行きます。", "last"),
        ("ja", "と", "「行く？」と聞いた。", "middle"),
    ],
)
def test_a_place_is_within_the_words_own_sentence(language, word, text, place):
    [span] = find_word(text, word, language)
    assert place_in_sentence(text, span, language) == place


def test_the_places_divide_the_pairs_and_the_rest_are_counted():
    everywhere = mined("de", place=["first", "middle", "last", "alone"])
    assert [pair.id for pair in everywhere] == [pair.id for pair in mined("de")]
    assert Counter(pair.extra["place"] for pair in everywhere) == {"first": 4, "middle": 7, "last": 2, "alone": 1}
    middle = mined("de", place="middle")
    assert list(middle) == list(everywhere.filter(place="middle"))
    assert middle.left_out == {'place is "first"': 4, 'place is "last"': 2, 'place is "alone"': 1}


def test_the_command_takes_a_language_and_places(tmp_path):
    flags = ["--word", "都", "--language", "zh", "--place", "first", "--out", str(tmp_path / "dou.csv")]
    (tmp_path / "zh.txt").write_text("好。都去吧！ __eou__ 我们都去。 __eou__ 好。", encoding="utf-8")
    shown = CliRunner().invoke(app, ["mine", str(tmp_path / "zh.txt"), *flags]).output
    assert 'Left out 1: place is "middle"' in shown
    assert [pair.corrupt for pair in interp.read_pairs(tmp_path / "dou.csv")] == ["好。去吧！"]


def test_an_excluded_phrase_matches_between_characters():
    pairs = interp.mine([["我喜欢这只狗。", "我只喝水。", "好。"]], "只", language="zh", exclude="[这那]只")
    assert ([pair.corrupt for pair in pairs], pairs.left_out) == (["我喝水。"], {'excluded by "[这那]只"': 1})


@pytest.mark.parametrize(
    ("word", "language"), [("也", None), ("也", "en"), ("も", "jp"), ("も", "zh"), ("ก็", "th"), ("iPhone", None)]
)
def test_mining_without_a_dictionary_for_the_script_is_refused(word, language):
    with pytest.raises(InputError, match='needs language="zh" for Chinese or "ja" for Japanese'):
        interp.mine(CORPORA / "zh.txt", word, language=language)


@pytest.mark.parametrize("kind", ["other_word", "shuffle"])
def test_controls_of_unspaced_text_need_the_language(kind):
    rows = [
        {"clean": "I just learned 你好.", "corrupt": "I learned 你好."},
        {"clean": "好，我也去", "corrupt": "好，我去"},
    ]
    with pytest.raises(InputError, match=r'id 2.*needs language="zh"'):
        interp.controls(rows, kind)
    assert len(interp.controls(rows, kind, language="zh")) == 2
    as_english = interp.controls(rows, kind, language="en")
    assert (len(as_english), sum(as_english.left_out.values())) == (1, 1)


@pytest.mark.parametrize(
    ("language", "word", "text", "expected"),
    [
        ("zh", "也", "我们也喜欢咖啡。", {"也喜欢咖啡。", "我们也咖啡。", "我们也喜欢。"}),
        ("ja", "も", "私も行きました。", {"も行きました。", "私も。"}),
        ("de", "nur", "Am 3. Mai z. B. nur", {"3. Mai z. B. nur", "Am 3. z. B. nur"}),
    ],
)
def test_a_control_deletes_one_whole_other_word(language, word, text, expected):
    pairs = interp.mine([[text, "Ok."]], word, language=language)
    assert {interp.controls(pairs, "other_word", seed=seed)[0].corrupt for seed in range(20)} == expected


def test_a_shuffle_moves_whole_words_with_their_marks_and_adds_no_space():
    rows = [{"clean": "我们「喜欢」咖啡。", "corrupt": "我们"}, {"clean": "哈哈哈哈哈", "corrupt": "哈"}]
    for seed in range(6):
        [control] = interp.controls(rows, "shuffle", seed=seed, language="zh")
        assert control.corrupt != control.clean and sorted(control.corrupt) == sorted(control.clean)
        assert all(word in control.corrupt for word in ("我们", "「喜欢」", "咖啡。"))


@pytest.mark.parametrize("language", PARTICLES)
@pytest.mark.parametrize("kind", ["other_word", "shuffle"])
def test_saved_pairs_remember_their_language(language, kind, tmp_path):
    pairs = mined(language, out=tmp_path / "pairs.csv")
    expected = interp.controls(pairs, kind, language=language)
    assert interp.controls(tmp_path / "pairs.csv", kind) == expected
    with_capitals = pairs.to_frame().rename(columns=str.title)
    assert [pair.corrupt for pair in interp.controls(with_capitals, kind)] == [pair.corrupt for pair in expected]


def test_a_column_of_languages_counts_only_in_mined_pairs():
    rows = [{"id": number, "clean": "an old cat", "corrupt": "old cat", "language": "go"} for number in range(20)]
    assert {pair.corrupt for pair in interp.controls(rows, "other_word")} == {"an old"}


@pytest.mark.parametrize(
    ("language", "turn", "expected"),
    [
        ("de", 'Für 5 € gibt es "Ja" und „Nein“ dazu ... oder?', 'Für 5 € gibt es "Ja" und „Nein“ dazu ... oder?'),
        (None, "„Ja“ und „Nein“ .", "„Ja“ und „Nein“."),
        ("de", " Wie geht ’ s , „ Chef “ ( z. B. heute ) ? ", "Wie geht’s, „Chef“ (z. B. heute)?"),
        ("fr", "Tu viens ? Oui .", "Tu viens ? Oui."),
        ("zh", "他 说 ： “ 我 也 去 。 ”", "他说：“我也去。”"),
        ("zh", "好的 我用 iPhone 拍。", "好的 我用 iPhone 拍。"),
        ("ja", "えっ！\u3000私も？", "えっ！\u3000私も？"),
    ],
)
def test_only_a_tokenisers_spaces_are_removed(language, turn, expected):
    assert detokenise(turn, language) == expected


def test_messages_are_joined_with_no_space_after_a_full_width_mark():
    messages = [{"role": "user", "content": text} for text in ("你好。", "在吗", "我也去")]
    assert read_corpus([messages])[0].turns == ("你好。在吗 我也去",)


def test_letters_that_were_saved_apart_from_their_marks_are_found():
    corpus = [[unicodedata.normalize("NFD", "水だけ飲んだ。"), "そう。"]]
    assert interp.mine(corpus, "だけ", language="ja")[0].corrupt == "水飲んだ。"


@pytest.mark.parametrize(
    ("language", "module", "extra"), [("zh", "rjieba", "chinese"), ("ja", "janome.tokenizer", "japanese")]
)
def test_a_missing_dictionary_is_refused_with_its_install_command(monkeypatch, language, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    segmentation._chinese_tools.cache_clear()
    segmentation._japanese_tokenizer.cache_clear()
    with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
        mined(language)
