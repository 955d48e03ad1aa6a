"""A table of texts and labels, as people save one."""

import io
import json
import statistics

import openpyxl
import pytest
from helpers import saved

from normlab import InputError
from normlab.core.spec import DataSpec
from normlab.train.data.labelled import read_labelled

ROWS = [(f"Review {n}, of a café", ["bad", "good"][n >= 50]) for n in range(100)]


def table(rows=ROWS, separator=",", header=("review", "stars")):
    return "".join(f'"{text}"{separator}{label}\n' for text, label in [header, *rows])


def read(content, name="reviews.csv", label="stars", **keys):
    notes = []
    spec = DataSpec(source=str(saved(content, name)), label=label, **keys)
    return read_labelled(spec, notes), " ".join(notes)


def test_a_table_sorted_by_its_label_has_each_class_on_both_sides():
    found, notes = read(table())
    assert sorted(found.train + found.validation) == sorted((t, y == "good") for t, y in ROWS)
    assert {y for _, y in found.train} == {y for _, y in found.validation} == {0, 1}
    assert "(2 classes) from 68 rows, and validating on 32" in notes


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (table(separator=";").replace("\n", "\r\n").encode("utf-8-sig"), "reviews.csv"),
        (table(separator="\t").encode("utf-16"), "reviews.tsv"),
        (table(header=("Review", " Stars ")), "reviews.csv"),
        (table([(t, f" {y.title()}" if "3" in t else y) for t, y in ROWS]), "reviews.csv"),
        (table([(t, f"{y}." if "3" in t else y) for t, y in ROWS]), "reviews.csv"),
        (table([(t, chr(ord(y[0]) + 0xFEE0) + y[1:]) for t, y in ROWS[:9]] + ROWS[9:]), "r.csv"),
        (table([(t, ["0", "1.0"][y == "good"]) for t, y in ROWS]), "reviews.csv"),
        ("".join(json.dumps({"review": t, "stars": y}) + "\n" for t, y in ROWS), "reviews.jsonl"),
    ],
    ids=["excel", "utf-16", "header", "case", "period", "full-width", "numbers", "jsonl"],
)
def test_every_way_to_save_it_gives_the_same_table(content, name):
    assert read(content, name)[0] == read(table())[0]


def test_a_quantity_is_standardized():
    found, _ = read(table([(text, n / 8) for n, (text, _) in enumerate(ROWS)]))
    values = [y for _, y in found.train + found.validation]
    assert (found.classes, statistics.pstdev(values)) == (0, pytest.approx(1))


def test_a_decimal_comma_is_read_where_another_number_proves_it():
    eighths = [(text, n / 8) for n, (text, _) in enumerate(ROWS)]  # 1,125 beside 1,25
    with_commas = table([(text, str(y).replace(".", ",")) for text, y in eighths], ";")
    assert read(with_commas)[0] == read(table(eighths))[0]


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u202f,", "'."])
@pytest.mark.parametrize("step", [37_000, 37.25])
def test_thousands_are_read_where_another_number_proves_their_separator(marks, step):
    plain = [(text, n * step) for n, (text, _) in enumerate(ROWS)]  # 1,043 beside 1,080.25
    spelling = str.maketrans(",.", marks)
    grouped = [(text, f"{y:,}".removesuffix(".0").translate(spelling)) for text, y in plain]
    assert read(table(grouped, ";"))[0] == read(table(plain))[0]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_tables_joined_end_to_end_get_no_class_from_the_second_header(mark):
    assert read(table(ROWS[:70]) + mark + table(ROWS[70:]))[0] == read(table())[0]


def test_a_columns_number_is_not_taken_for_its_header_where_it_is_also_a_label():
    rows = [(text, 1 + n % 5) for n, (text, _) in enumerate(ROWS)]
    assert read(table(rows[1:], header=rows[0]), label="2")[0] == read(table(rows))[0]
    assert read(table(rows, header=(0, 1)), label="1")[0] == read(table(rows))[0]  # from pandas


def test_a_class_that_may_be_a_typo_is_named():
    assert "'godo' has only 1" in read(table([*ROWS, ("Fine, thanks", "godo")]))[1]
    assert "typo" not in read(table())[1]


def test_rows_without_a_label_are_left_out_and_counted():
    found, notes = read(table([*ROWS, ("Unrated", ""), ("Nor this", "N/A")]))
    assert found == read(table())[0] and "left out 2 with no label" in notes


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (table(), {"label": "star"}, "stars"),
        (table(ROWS[::2]), {}, "only 50 labelled rows"),
        (table([(text, "good") for text, _ in ROWS]), {}, "every row has the same"),
        (table([(text, f"id{text[7:9]}".strip(",")) for text, _ in ROWS]), {}, "100 different"),
        (table([(t, f"{37 * n:,}") for n, (t, _) in enumerate(ROWS)], ";"), {}, "1,036 could"),
        (table([*ROWS[:9], ("Some", "3,5"), ("Many", "1.250")], ";"), {}, "line 12: 1.250 could"),
        (table(), {"name": "reviews.txt"}, "needs a table"),
    ],
    ids=["column", "few", "same", "distinct", "thousands", "point", "text"],
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(content, keys, message):
    with pytest.raises(InputError, match=message):
        read(content, **keys)


RATED = [(f"Review {n}", 1 + n % 41 / 10) for n in range(400)]


@pytest.mark.parametrize("gap", ["NA", "None", "-", "?", "#DIV/0!", "<NA>", "n.a.", "—", "\\N"])
def test_a_quantity_with_gaps_is_the_quantity_without_those_rows(gap):
    gappy = [(text, gap if n % 20 == 0 else stars) for n, (text, stars) in enumerate(RATED)]
    found, notes = read(table(gappy))
    assert found == read(table([row for row in gappy if row[1] != gap]))[0]
    assert found.classes == 0 and "left out 20" in notes


@pytest.mark.parametrize("form", ["${}", "{}%", "{} €", '"$1,00{}"'])
def test_a_quantity_may_have_its_unit(form):
    found, plain = read(table([(t, form.format(y)) for t, y in RATED]))[0], read(table(RATED))[0]
    assert dict(found.train) == pytest.approx(dict(plain.train))


def test_a_stray_word_among_numbers_is_named_and_none_among_words_is_a_class():
    with pytest.raises(InputError, match="line 3: the label 'tbd' is no number"):
        read(table([RATED[0], ("Odd", "tbd"), *RATED[1:]]))
    degrees = [(text, ["none", "mild", "-"][n % 3]) for n, (text, _) in enumerate(RATED)]
    assert read(table(degrees))[0].classes == 3
    counts = [(text, ["none", 1, 2, "3+"][n % 4]) for n, (text, _) in enumerate(RATED)]
    assert read(table(counts))[0].classes == 4


def test_no_held_out_text_is_trained_on():
    found, _ = read(table(ROWS * 4 + [(f" {text.upper()}", label) for text, label in ROWS]))
    train, held_out = ({t.lower() for t, _ in rows} for rows in (found.train, found.validation))
    assert (len(train), len(held_out), train & held_out) == (68, 32, set())
    found, _ = read(table(ROWS + [("[deleted]", "other")] * 50))
    assert [text for text, _ in found.train].count("[deleted]") == 50
    other = saved(table([*ROWS[:9], ("New", "good")]), "other.csv")
    found, notes = read(table(), validation=str(other))
    assert found.validation == [("New", 1)] and "left out 9 that training has too" in notes


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_workbook_is_read_as_its_table_would_be():
    rows = [["My survey"], [], ["Review", "Stars"], *RATED, ["Broken", "#DIV/0!"]]
    found, notes = read(workbook(about=[["Made in May"]], data=rows), "reviews.xlsx")
    assert found == read(table(RATED))[0] and "reading the sheet 'data'" in notes
    with pytest.raises(InputError, match="several sheets that could be the table: may, june"):
        read(workbook(may=rows, june=rows), "reviews.xlsx")
    with pytest.raises(InputError, match="damaged"):
        read(workbook(may=rows)[:-99], "reviews.xlsx")


def test_a_workbook_is_read_as_it_is_shown():
    rows = [["Review", "Stars"], *([f"{text}\nand more", stars] for text, stars in RATED)]
    clean, _ = read(workbook(data=rows), "reviews.xlsx")
    rows[70].append("A remark beside the table")
    assert read(workbook(data=rows, hidden=rows), "reviews.xlsx")[0] == clean
    with pytest.raises(InputError, match="row 402: the label 'tbd'"):
        read(workbook(data=[*rows, ["Odd", "tbd"]]), "reviews.xlsx")
