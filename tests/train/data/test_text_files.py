import bz2
import gzip
import hashlib
import lzma
import os
import unicodedata
from pathlib import Path

import pytest
from helpers import TEXT, load_corpus, posix_only, read, saved
from hypothesis import given
from hypothesis import strategies as st

from normlab import InputError
from normlab.train.data import decoding

SHA256 = hashlib.sha256(TEXT.encode()).hexdigest()
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(40)

FORMS = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-le": TEXT.encode("utf-16-le"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "cp1252": TEXT.encode("cp1252"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "gzip": gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_text_gives_the_same_corpus_however_it_was_saved(form):
    plain, _ = load_corpus(saved(TEXT, "plain.txt"), Path("first"), vocab=300)
    corpus, notes = load_corpus(saved(FORMS[form], "any.extension"), Path("second"), vocab=300)
    assert corpus.record.sha256 == SHA256
    assert corpus.record == plain.record
    assert (f"guessed the encoding {form}" in notes) == (
        form in ("cp1252", "utf-16-le", "utf-16-be")
    )


@given(
    st.text(st.characters(exclude_categories=["C"]) | st.sampled_from("\n e\u0301\u1100\u1161")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_where_a_file_is_cut_into_blocks_changes_nothing(
    tmp_path_factory, text, encoding, line_end, block
):
    text = f"Text: {text}"
    path = tmp_path_factory.getbasetemp() / "blocks.txt"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BLOCK", block)
        assert read(path)[0] == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "plain line\n" * 200_000 + "Only here: déjà vu.\n"),
        ("cp1252", "Größe und Maß: schön, übel, äußerst früh.\n" * 20),
        ("cp1251", "Съешь же ещё этих мягких французских булок, да выпей чаю.\n" * 20),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy, a pak šel domů.\n" * 20),
        ("cp1250", "Zażółć gęślą jaźń, bo już późno i trzeba wracać do domu.\n" * 20),
        ("iso8859-2", "Tegnap este a gyönyörű hídon sétáltunk, és későn értünk haza.\n" * 20),
        ("cp1254", "Yarın sabah erkenden çarşıya gidip taze ekmek ve yoğurt alacağım.\n" * 20),
        ("cp1257", "Rytoj anksti eisiu į turgų, nes reikia šviežios duonos ir sūrio.\n" * 20),
        (
            "shift_jis",
            "これは日本語の文章です。今日は天気がとても良いので、散歩に行きます。\n" * 20,
        ),
    ],
    ids=lambda value: value[:9],
)
def test_a_legacy_encoding_is_guessed_and_reported(encoding, text):
    got, notes = read(saved(text.encode(encoding)))
    example = notes.partition("“")[2].partition("”")[0]
    assert got == text and "guessed the encoding" in notes
    assert example in text and not example.isascii()


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mred\x1b[0m\n" * 50,
        "\x1b[31mrosé\x1b[0m\n" * 50,
        "a ~{<:Ky2;S{~} b",
        '<meta charset="iso-8859-1"> café',
        "a" + "é" * 100_000,
    ],
    ids=["colours", "accented colours", "like HZ", "declared otherwise", "cut in a character"],
)
def test_utf8_that_resembles_something_else_is_read_as_it_is(text):
    assert read(saved(text)) == (text, "")


def test_a_stated_encoding_overrides_the_guess():
    text = "Příliš žluťoučký kůň.\n"
    assert read(saved(text.encode("cp1250")), encoding="cp1250") == (text, "")
    assert read(saved(text.encode("utf-8-sig")), encoding="utf-8") == (text, "")
    with pytest.raises(InputError, match=r"text\.txt is not valid ascii"):
        read(saved(text), encoding="ascii")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n\t\n", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"Too little.", "is too short: .* needs 9 of each"),
        (bytes(range(256)) * 50, "is binary"),
        (b"%PDF-1.7 " + TEXT.encode(), r"is binary \(application/pdf\)"),
        (TEXT.encode() * 9 + b"\0\0\0", "is binary, or damaged"),
        (gzip.compress(TEXT.encode())[:-30], "is truncated"),
        (gzip.compress(TEXT.encode())[:-8] + bytes(8), "is damaged"),
        (TEXT.encode() + "€".encode()[:2], "is not valid utf-8 on line 401.* truncated"),
        (TEXT.encode("utf-16")[:-1], "is not valid utf-16 on line 400.* truncated"),
        (TEXT.encode() + b"caf\xe9\n", "is not valid utf-8 on line 401.* mixes encodings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_with_its_name_and_the_cause(content, cause):
    with pytest.raises(InputError, match=rf"text\.txt {cause}"):
        load_corpus(saved(content))


@posix_only
def test_a_folder_is_read_in_a_stable_order_and_says_what_it_skipped():
    saved("two", "books/b/z.md")
    saved('{"text": "three"}\n', "books/c.jsonl")
    saved("one".encode("utf-16"), "books/a.txt")
    saved(PNG, "books/b/picture.png")
    saved("text" * 400_000 + "\0", "books/b/late.dat")
    saved("", "books/empty.txt")
    saved("x,y\n1,2\n", "books/numbers.csv")
    saved("secret", "books/.git/config")
    saved("<html>", "books/out/report.html")
    saved("{}", "books/out/normlab-store/study.json")
    Path("books/loop").symlink_to(".")
    Path("books/gone").symlink_to("nowhere")
    os.mkfifo("books/pipe")
    text, notes = read("books")
    assert text == "one\n\ntwo\n\nthree"
    assert "read 3 of its files, and skipped 9" in notes
    for name in (
        "picture.png",
        "late.dat",
        "empty.txt",
        "numbers.csv",
        ".git",
        "out",
        "loop",
        "gone",
    ):
        assert f"{name}: it " in notes


def test_a_truncated_file_in_a_folder_stops_the_study():
    saved(TEXT, "books/a.txt")
    saved(gzip.compress(TEXT.encode())[:-30], "books/b.txt.gz")
    with pytest.raises(InputError, match=r"b\.txt\.gz is truncated"):
        read("books")


def test_a_folder_without_text_is_refused():
    saved(PNG, "books/a.png")
    with pytest.raises(InputError, match=r"books is empty of text.*a\.png"):
        read("books")


def test_a_validation_file_inside_the_folder_is_not_trained_on():
    saved("train", "books/a.txt")
    assert read("books", validation=str(saved("held out", "books/v.txt")))[0] == "train"


def test_a_stated_encoding_yields_to_a_byte_order_mark_and_warns_about_utf8():
    assert read(saved(TEXT.encode("utf-8-sig")), encoding="cp1252") == (TEXT, "")
    assert "is valid UTF-8, but is read as cp1252" in read(saved("café\n"), encoding="cp1252")[1]


def test_a_folder_that_is_also_the_output_folder_reads_the_same_again():
    for name in ("~draft.txt", "report.html", "results.csv", "figures/a.svg", "normlab-store/a"):
        saved("words", name)
    assert read(".", validation="python-docs")[0] == read("~draft.txt")[0] == "words"
