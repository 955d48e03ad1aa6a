import csv
import gzip
import io
import json
import sys
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from helpers import read, saved
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from normlab import InputError

ROWS = [
    'First, a "quoted" café; then more words.',
    "Second row\nwith a line break, and more words.",
    "Third row\twith a tab and quite a few words.",
]
JOINED = "\n\n".join(ROWS)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def numbered(header):
    return [header, *([f"doc-{number}", text] for number, text in enumerate(ROWS))]


PLAIN = numbered(["id", "text"])
LINES = "".join(json.dumps({"id": i, "body": text}) + "\n" for i, text in enumerate(ROWS))
FORMS = {
    "a.csv": table(PLAIN),
    "a.tsv": table(PLAIN, delimiter="\t"),
    "A.CSV.GZ": gzip.compress(table(PLAIN).encode()),
    "semicolons.csv": table(PLAIN, delimiter=";").encode("cp1252"),
    "tabs.csv": table(PLAIN, delimiter="\t").encode("utf-16"),
    "sep.csv": "sep=;\n" + table(PLAIN, delimiter=";"),
    "case.csv": table(numbered(["ID", " Text "])).encode("utf-8-sig"),
    "guessed.csv": table(numbered(["id", "body"])),
    "title.csv": table([["My export"], [], *numbered(["id", "body"])]),
    "padded-title.csv": table(
        [["My export", ""], ["", ""], *numbered(["id", "body"])], delimiter=";"
    ),
    "title-with-comma.csv": "Plays, 1600\n" + table(PLAIN),
    "gaps.csv": table([PLAIN[0], [], PLAIN[1], ["", ""], *PLAIN[2:], []]),
    "index.csv": table(numbered(["", "body"])),
    "single.csv": table([["body"], *([text] for text in ROWS)]),
    "single-semicolons.csv": table([["text"], *([text] for text in ROWS)], delimiter=";"),
    "headless.csv": table(PLAIN[1:]),
    "a.jsonl": LINES,
    "gaps.ndjson": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "strings.jsonl": "\n".join(map(json.dumps, ROWS)),
    "nested.jsonl": "\n".join(json.dumps({"doc": {"body": text}}) for text in ROWS),
    "lines.json": LINES,
    "list.json": json.dumps([{"text": text.replace("\n", "\r\n")} for text in ROWS], indent=1),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_text(name):
    assert read(saved(FORMS[name], name))[0] == JOINED


def test_parquet_gives_the_same_text_and_needs_its_extra(monkeypatch):
    parquet.write_table(pyarrow.table({"n": [1, 2, 3], "body": ROWS}), "a.parquet")
    assert read("a.parquet")[0] == JOINED
    with pytest.raises(InputError, match=r"cut\.parquet is truncated"):
        read(saved(Path("a.parquet").read_bytes()[:-20], "cut.parquet"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="`parquet` extra"):
        read("a.parquet")


CELLS = st.text(st.sampled_from(list("abé ,;\t|\"'\n")), max_size=30).map(lambda s: f"word{s}.")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    saved(table([["note", "text"], *rows], delimiter=delimiter), path)
    assert read(path)[0] == "\n\n".join(text for _, text in rows)


def test_a_raw_tsv_keeps_its_quotes():
    text, _ = read(saved('id\ttext\n1\t"Hello," she said.\n2\t"Never closed\n', "a.tsv"))
    assert text == '"Hello," she said.\n\n"Never closed'


def test_a_very_long_cell_is_whole():
    long = "word " * 200_000
    assert read(saved(table([["text"], [long]]), "a.csv"))[0] == long


def test_what_was_guessed_and_left_out_is_said():
    _, notes = read(saved(table([["Title"], *numbered(["id", "body"]), ["doc-9", ""]]), "a.csv"))
    assert "reading the column 'body'" in notes
    assert "skipped 1 row above the header" in notes
    assert "skipped 1 row with no text in 'body', first at line 7" in notes


def test_two_columns_of_prose_need_a_choice():
    path = saved(
        table([["id", "Question", "Answer"], *([1, text, text.upper()] for text in ROWS)]), "a.csv"
    )
    with pytest.raises(InputError, match=r"data\.field=NAME, from: Question, Answer"):
        read(path)
    assert read(path, field="answer")[0] == JOINED.upper()
    with pytest.raises(InputError, match=r"no column 'reply'.*id, Question, Answer"):
        read(path, field="reply")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES + "\n{oops}\n" + LINES, "line 5: not valid JSON"),
        ("a.jsonl", '[\n{"text": "a"}\n]\n', "one JSON list, end its name with .json"),
        ("a.jsonl", LINES[:-9], "line 3: not valid JSON.*truncated"),
        ("a.jsonl", LINES + "[1]\n", "line 4: expected an object"),
        ("a.jsonl", LINES + '{"body": [7, 8]}\n', "line 4: 'body' holds list"),
        ("a.jsonl", LINES + '{"body": "\\ud83d"}\n', "line 4: .*surrogate"),
        ("a.json", '[{"text": "a"}, {"te', "not valid JSON, or is truncated"),
        (
            "a.csv",
            'id,text\n1,Fine words\n2,"Cut off in the mid',
            "line 3: a quoted cell never closes",
        ),
        ("a.csv", "id,text\n1,Fine\n2,Fine too\n3,Not, quoted\n", "line 4: the row has 3 cells"),
        ("a.csv", "id,text\n", "is empty"),
        ("a.csv", "x,y\n1,2\n3,4\n", "has no column of text"),
    ],
)
def test_a_broken_table_is_refused_with_the_place(name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(saved(content, name))


def test_a_value_that_equals_the_usual_column_name_is_no_header():
    rows = [["id", "type", "message"], *([f"m{i}", "text", text] for i, text in enumerate(ROWS))]
    assert read(saved(table(rows), "a.csv"))[0] == JOINED


def test_identifiers_are_not_taken_for_the_text():
    with pytest.raises(InputError, match="no column of text among: id, scores"):
        read(saved('{"id": "conv_1", "scores": [1, 2]}', "a.jsonl"))


def test_two_stray_quotes_late_in_a_raw_tsv_join_no_rows():
    texts = ["plain words"] * 60 + ['"opens here', "plain words", 'closes here"']
    content = "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))
    assert read(saved(content, "a.tsv"))[0] == "\n\n".join(texts)


def turns(role, said, wrap=lambda text: text):
    return [{role: "user", said: wrap(ROWS[0])}, {role: "assistant", said: wrap(ROWS[1])}]


CHATS = {
    "openai": {"category": "open qa", "messages": turns("role", "content")},
    "parts": {"messages": turns("role", "content", lambda t: [{"type": "text", "text": t}])},
    "tools": {"messages": [*turns("role", "content"), {"role": "assistant", "content": None}]},
    "with its prompt": {"prompt": ROWS[0], "messages": turns("role", "content")},
    "sharegpt": {"id": "a 1", "conversations": turns("from", "value")},
    "gemini": {"contents": turns("role", "parts", lambda text: [{"text": text}])},
    "bare": turns("role", "content"),
    "alpaca": {"output": ROWS[1], "input": "", "instruction": ROWS[0]},
    "dolly": {"instruction": ROWS[0], "context": "", "response": ROWS[1], "category": "open qa"},
    "completion": {"prompt": ROWS[0], "completion": ROWS[1]},
}


@pytest.mark.parametrize("shape", CHATS)
def test_chat_and_instruction_data_train_on_what_is_said(shape):
    assert read(saved(json.dumps(CHATS[shape]), "a.jsonl"))[0] == f"{ROWS[0]}\n{ROWS[1]}"


def test_columns_can_be_joined_as_the_refusal_suggests():
    path = saved(json.dumps({"chosen": turns("role", "content"), "why": ROWS[2]}), "a.jsonl")
    with pytest.raises(InputError, match=r"from: chosen, why. Or join them: chosen\+why"):
        read(path)
    assert read(path, field="chosen+why")[0] == "\n".join(ROWS)


@pytest.mark.parametrize("first_cells", [("ham", "spam", "ham", "ham"), ("a1", "a2", "a3", "a4")])
def test_a_table_without_a_header_keeps_a_short_first_row(first_cells):
    content = table(zip(first_cells, ["Ok see you", *ROWS], strict=True), delimiter="\t")
    assert read(saved(content, "a.tsv"))[0] == f"Ok see you\n\n{JOINED}"


def test_a_columns_number_picks_it_though_a_cell_holds_that_number():
    assert read(saved(table(enumerate(ROWS, 1)), "a.csv"), field="2")[0] == JOINED


def test_a_workbooks_cell_is_not_split_at_a_delimiter():
    book, texts = (
        openpyxl.Workbook(),
        [f"This is the text of row {n}; it goes on" for n in range(9)],
    )
    for text in texts:
        book.active.append([text])
    book.save("a.xlsx")
    assert read("a.xlsx")[0] == "\n\n".join(texts)


@pytest.mark.parametrize("second", [["number", "free text"], ["", "body"]])
def test_the_second_row_of_a_header_is_no_text(second):
    text, notes = read(saved(table([["id", "review"], second, *enumerate(ROWS)]), "a.csv"))
    assert text == JOINED and "skipped the row under the header" in notes


def test_a_first_row_with_a_gap_is_no_header():
    content = table([["stars", "review"], ["", "Not rated"], *enumerate(ROWS)])
    assert read(saved(content, "a.csv"))[0] == f"Not rated\n\n{JOINED}"


ASKED = "What is six times seven, please?"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": [ASKED]}, {"role": "bot", "content": "0"}]},
        {"messages": [{"role": "user", "content": ASKED}, {"role": "bot", "content": 0}]},
        {"messages": [{"content": {"parts": [ASKED]}}, {"content": [{"text": 0}, {"image": "x"}]}]},
        {"contents": [{"role": "user", "parts": [ASKED]}, {"role": "model", "parts": [0]}]},
        {"conversation": [[ASKED, "0"]]},
        {"prompt": ASKED, "completion": 0.0},
        {"prompt": ASKED, "completion": "0", "id": 17},
        {"instruction": ASKED, "input": "", "output": "0"},
        {"instruction": ASKED, "input": float("nan"), "output": "0"},
        {"question": f"{ASKED}\n0", "choices": ["the first of them", "the second of them"]},
    ],
)
def test_all_that_a_chat_or_an_instruction_says_is_read(row):
    assert read(saved(json.dumps(row) + "\n", "a.jsonl"))[0] == f"{ASKED}\n0"
