import functools
import hashlib
import http.server
import math
import threading
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import TEXT, load_corpus, saved
from tokenizers import Tokenizer, normalizers

from normlab import InputError
from normlab.train.data import corpus as counting
from normlab.train.data import prepare, reading, tokenizing


def test_the_text_is_split_before_it_is_tokenized_and_nothing_is_lost():
    text = TEXT + "Unseen: 日本語 🙂\n"
    corpus, _ = load_corpus(saved(text), vocab=300)
    train, validation = (corpus.decode(part.tolist()) for part in (corpus.train, corpus.scored))
    assert train + validation == text
    assert len(train.encode()) == pytest.approx(0.9 * len(text.encode()), abs=4)
    assert corpus.record.bytes_per_token == len(validation.encode()) / len(corpus.scored)


def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole(monkeypatch):
    monkeypatch.setattr(tokenizing, "_PIECE", 50)
    corpus, _ = load_corpus(saved(TEXT.replace(".\n", ".  \n\n  ")), vocab=400)
    whole = Tokenizer.from_str(corpus.codec.definition).encode(corpus.decode(corpus.train.tolist()))
    assert corpus.train.tolist() == whole.ids


def test_the_tokenizer_learns_from_a_bounded_sample_of_the_whole_text(monkeypatch):
    monkeypatch.setattr(tokenizing, "_PIECE", 100)
    with tokenizing.new_spool() as text:
        text.write("early " * 5000 + "late " * 6000)
        sample = "".join(tokenizing.Span(text, 0, text.size).sample(2000))
    assert len(sample) == pytest.approx(2000, abs=100)
    assert sample.count("early") * 6 == pytest.approx(sample.count("late") * 5, rel=0.2)


def test_a_small_text_gives_fewer_tokens_than_asked_for():
    record = load_corpus(saved(TEXT), vocab=5000)[0].record
    assert 256 < record.vocab == record.baselines.uniform < 1000


def test_baselines_match_plain_counting(monkeypatch):
    monkeypatch.setattr(counting, "_CHUNK", 1000)
    corpus, _ = load_corpus(saved(TEXT), tokenizer="bytes")
    train, pairs = corpus.train.tolist(), list(pairwise(corpus.scored.tolist()))
    singles, doubles, firsts = Counter(train), Counter(pairwise(train)), Counter(train[:-1])
    unigram = [(singles[b] + 0.5) / (len(train) + 128) for _, b in pairs]
    bigram = [
        (doubles[a, b] + 20 * u) / (firsts[a] + 20)
        for (a, b), u in zip(pairs, unigram, strict=True)
    ]
    expected = [math.exp(-sum(map(math.log, each)) / len(pairs)) for each in (unigram, bigram)]
    assert [value for _, value in corpus.record.baselines] == pytest.approx([256, *expected])


def test_bits_per_byte_of_a_uniform_guess_over_bytes_is_eight(corpus):
    assert corpus.record.bits_per_byte(math.log(256)) == pytest.approx(8)


def test_a_batch_depends_on_the_seed_and_the_step_alone(corpus):
    batch = corpus.batch(seed=1, step=5, rows=4, context=8)
    assert np.array_equal(batch, corpus.batch(1, 5, 4, 8))
    assert not np.array_equal(batch, corpus.batch(5, 1, 4, 8))
    assert all(bytes(row.tolist()) in bytes(corpus.train.tolist()) for row in batch)


def test_the_text_is_tokenized_once_into_a_valid_safetensors_file(monkeypatch):
    first, _ = load_corpus(saved(TEXT), vocab=300)
    [path] = Path("cache").glob("*.safetensors")
    assert np.array_equal(safetensors.numpy.load_file(path)["train"], first.train)
    monkeypatch.setattr(prepare, "_tokenize", None)
    assert load_corpus(saved(TEXT, "moved.txt"), vocab=300)[0].record == first.record


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.json"])
def test_damaged_tokens_are_named_and_made_again(pattern):
    tokens = load_corpus(saved(TEXT), vocab=300)[0].train.tolist()
    [path] = Path("cache").glob(pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    corpus, notes = load_corpus("text.txt", vocab=300)
    assert (f"{path} is damaged" in notes, corpus.train.tolist()) == (True, tokens)


def test_the_evaluation_cap_spreads_over_the_validation_text():
    scored = counting.scored_part(np.arange(100_000), cap=4096)
    assert (len(scored), scored[0], scored[-1]) == (4096, 0, 99_999)
    record = load_corpus(saved(TEXT), tokenizer="bytes", eval_tokens=100)[0].record
    assert record.scored_tokens == 100 < record.validation_tokens


def test_a_separate_validation_file_and_the_warning_about_repeats():
    text = TEXT.replace("\n", " ")  # some of its lines repeat by chance
    saved(text[:12_000])
    corpus, notes = load_corpus("text.txt", validation=str(saved(text[12_000:], "new.txt")))
    assert corpus.decode(corpus.train.tolist()) == text[:12_000]
    assert "repeats" not in notes
    half_seen = saved(text[1001:3001] + text[12_000:14_000], "seen.txt")
    corpus, notes = load_corpus("text.txt", validation=str(half_seen))
    assert corpus.record.repeated_share == pytest.approx(0.5, abs=0.05)
    assert "of the validation text repeats training text" in notes


def test_someone_elses_tokenizer_neither_truncates_nor_hides_its_losses(monkeypatch):
    trained, _ = load_corpus(saved(TEXT), vocab=300)
    tokenizer = Tokenizer.from_str(trained.codec.definition)
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=50_000)
    tokenizer.save("tokenizer.json")
    corpus, notes = load_corpus("text.txt", tokenizer="tokenizer.json")
    assert (corpus.train.tolist(), notes) == (trained.train.tolist(), "")

    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save("tokenizer.json")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "tokenizer.json")
    assert "does not keep all of the text" in load_corpus("text.txt", tokenizer="someone/model")[1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("byte", "Did you mean bytes"),
        ("gone.json", "gone.json does not exist"),
        ("text.txt", "is not a tokenizer.json"),
        ("nobody/nothing", "cannot get 'nobody/nothing' from Hugging Face"),
    ],
)
def test_a_wrong_tokenizer_is_refused(name, cause):
    saved(TEXT)
    with pytest.raises(InputError, match=cause):
        tokenizing.load_codec(name)


def test_token_ids_from_npy_and_from_nanogpt():
    ids = np.random.default_rng(0).integers(70, size=2000)
    np.save("rows.npy", ids.reshape(20, 100).astype(">i4"))
    Path("nano").mkdir()
    ids[:1800].astype("<u2").tofile("nano/train.bin")
    ids[1800:].astype("<u2").tofile("nano/val.bin")
    for source in ("rows.npy", "nano"):
        corpus, _ = load_corpus(source)
        assert corpus.train.tolist() + corpus.scored.tolist() == ids.tolist()
        assert (corpus.record.vocab, corpus.record.bits_per_byte(1.0)) == (70, None)
    np.save("large.npy", ids + 70_000)
    assert load_corpus("large.npy")[0].train.tolist() == (ids[:1800] + 70_000).tolist()
    with pytest.raises(InputError, match="has only 256 tokens"):
        load_corpus("large.npy", tokenizer="bytes")


@pytest.mark.parametrize(
    ("array", "cut", "cause"),
    [
        (np.zeros(500), 0, "holds float64"),
        (np.arange(-1, 500), 0, "token ids from -1"),
        (np.arange(500), 9, "is truncated"),
        (np.array([{}] * 500), 0, "no .npy array of ids"),
        (np.arange(0), 0, "is empty|is truncated"),
        (np.arange(20), 0, "is too short"),
    ],
)
def test_bad_token_ids_are_refused(array, cut, cause):
    np.save("ids.npy", array)
    saved(Path("ids.npy").read_bytes()[: -cut or None], "ids.npy")
    with pytest.raises(InputError, match=f"ids.npy .*({cause})"):
        load_corpus("ids.npy")


def test_a_broken_nanogpt_folder_is_refused():
    saved(bytes(2000), "nano/train.bin")
    with pytest.raises(InputError, match=r"Cannot read nano/val\.bin"):
        load_corpus("nano")
    np.arange(100, 900, dtype="<u4").tofile("nano/val.bin")
    with pytest.raises(InputError, match="32 bits"):
        load_corpus("nano")
    saved(bytes(201), "nano/val.bin")
    with pytest.raises(InputError, match=r"val\.bin is truncated"):
        load_corpus("nano")


def test_python_docs_has_no_repeated_paragraph_and_does_not_leak():
    paragraphs = reading.python_docs().split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000
    assert load_corpus("python-docs")[0].record.repeated_share < 0.05


def test_shakespeare_is_downloaded_once_checked_and_not_needed_offline(monkeypatch):
    saved(TEXT, "site/input.txt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("NORMLAB_CACHE", "downloads")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            reading, "SHAKESPEARE_URL", f"http://127.0.0.1:{server.server_port}/input.txt"
        )
        with pytest.raises(InputError, match="its checksum is wrong"):
            reading.fetch_shakespeare()
        monkeypatch.setattr(
            reading, "SHAKESPEARE_SHA256", hashlib.sha256(TEXT.encode()).hexdigest()
        )
        assert reading.fetch_shakespeare().read_bytes() == TEXT.encode()
        server.shutdown()
    assert load_corpus("tinyshakespeare")[0].record.sha256 == reading.SHAKESPEARE_SHA256
    monkeypatch.setenv("NORMLAB_CACHE", "elsewhere")
    with pytest.raises(InputError, match="pass a file with --data"):
        reading.fetch_shakespeare()


def test_short_rows_that_leak_into_validation_are_found_in_any_order():
    rows = [
        f"Row {number} tells of {number * 7919} things, and then it is over."
        for number in range(400)
    ]
    saved("\n".join(rows), "train.txt"), saved("\n".join(rows[::-2]), "held.txt")
    corpus, notes = load_corpus("train.txt", validation="held.txt", tokenizer="bytes")
    assert corpus.record.repeated_share == 1 and "100% of the validation text repeats" in notes
    assert load_corpus("train.txt", tokenizer="bytes")[0].record.repeated_share == 0


@pytest.mark.parametrize(
    ("name", "magic", "kind"), [("train.bin", 20240520, "<u2"), ("web_01.bin", 20240801, "<u4")]
)
def test_the_header_of_llm_c_is_not_read_as_tokens(name, magic, kind):
    ids, header = np.arange(500) % 50, np.zeros(256, "<i4")
    header[:3] = magic, 1, len(ids)
    content = header.tobytes() + ids.astype(kind).tobytes()
    assert load_corpus(saved(content, name))[0].train.tolist() == ids[:450].tolist()
    with pytest.raises(InputError, match="truncated or damaged: its header counts 500"):
        load_corpus(saved(content[:-4], name))
