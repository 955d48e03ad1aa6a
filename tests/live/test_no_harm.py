"""Watching changes no state, keeps no memory, makes nobody wait, and stops no sound run."""

import collections
import contextlib
import copy
import functools
import gc
import pickle
import random
import signal
import sys
import traceback
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import posix_only
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from watched import GOOD_RATE, are_identical, batch, codes, fresh, loss_of, train, watch

from normlab.probe import courier, internals


class Remembering(nn.Module):
    """Each pass changes every kind of state that people keep on a model."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 128), nn.Linear(128, 4)
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)
        self.register_buffer("queue", torch.randn(128, 65536))
        self.at, self.numpy, self.python = 0, np.random.default_rng(0), random.Random(0)
        self.recent, self.nested = collections.deque(maxlen=4), {"seen": []}
        self.listed, self.cache = [torch.zeros(8, 128)], types.SimpleNamespace(last=0)
        self.array = np.zeros(1)

    def forward(self, x):
        h = self.body(x)
        new = h.detach()
        self.teacher.weight.mul_(0.9).add_(self.body.weight.detach(), alpha=0.1)
        h = h * self.numpy.random() * self.python.random() + self.teacher(x) + self.array[0]
        h = h + self.queue[:, :256].sum(1) + sum(self.recent) + sum(self.nested["seen"][-3:])
        h = h + self.listed[0].clone() + self.cache.last
        self.queue[:, self.at : self.at + 8] = new.T
        self.recent.append(new), self.nested["seen"].append(new), self.listed[0].copy_(new)
        self.at, self.cache.last = self.at + 8, new
        self.array += 0.1
        return self.head(h / 30)


@pytest.mark.parametrize("replay", [False, True])
def test_state_on_the_model_is_bit_for_bit(replay):
    def run():
        torch.manual_seed(0)
        model = Remembering()
        optimizer = torch.optim.SGD(model.parameters(), 1e-2)
        for _ in range(6):
            model(torch.randn(8, 16)).tanh().square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return model

    with watch(replay=replay) as watcher:
        watched = run()
    assert are_identical(run(), watched) and "replayed" not in str(watcher.result().notes)
    assert (watcher.result().signal is not None) and watcher.result().steps == 6


def test_no_graph_of_a_validation_without_no_grad_is_kept():
    class Kept:
        pass

    body, head, saved = (
        nn.Sequential(nn.Linear(8, 32), nn.Tanh()),
        nn.Linear(32, 2),
        weakref.WeakSet(),
    )
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 1e-2)

    def pack(_tensor):
        saved.add(kept := Kept())
        return kept

    with watch():
        head(body(torch.randn(4, 8))).square().mean().backward()
        optimizer.step()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
            for _ in range(40):
                head(body(torch.randn(4, 8))).argmax(1)
        assert not saved


def test_a_model_that_the_script_drops_is_freed():
    with watch():
        model, optimizers = fresh(depth=2)
        train(model, optimizers, 4)
        left = [weakref.ref(each) for each in (model, model.blocks[0], *optimizers)]
        del model, optimizers
        gc.collect()
        assert [each() for each in left] == [None] * 3


class Largest(internals.DispatchMode):
    size = 0

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_score_matrix_of_a_fused_attention_is_made(monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)

        def forward(self, x):
            heads = self.mix(self.norm(x))[:, None]
            return x + nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0]

    monkeypatch.setattr(internals, "_disable_current_modes", contextlib.nullcontext)
    model, length = nn.Sequential(Block(), Block()), 2048
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with watch() as watcher, Largest() as largest:
        model(torch.randn(2, length, 8)).square().mean().backward()
        optimizer.step()
    assert all(watcher.result().readings[0]["logit"]) and largest.size <= 64 * length


def test_an_attention_without_queries_runs_as_it_does_unwatched():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)

        def forward(self, x):
            keys = self.mix(self.norm(x))[:, None]
            none = keys[:, :, :0]  # as for a picture without boxes
            return x + ((none @ keys.mT).softmax(-1) @ keys).sum() + keys[:, 0]

    model = nn.Sequential(Block(), Block())
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with watch() as watcher:
        model(torch.randn(4, 3, 8)).square().mean().backward()
        optimizer.step()
    assert watcher.result().steps == 1 and watcher.result().signal > 0.1


@pytest.mark.skipif(torch.__version__ < "2.5", reason="it has no selective checkpointing")
def test_a_checkpointed_loss_is_not_computed_again_for_the_gain():
    def run():
        (model, [optimizer]), calls = fresh(depth=2), []
        policy = functools.partial(
            checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default]
        )

        def loss(tokens, targets):
            calls.append(1)
            return loss_of(model(tokens), targets)

        for _ in range(4):
            checkpoint.checkpoint(loss, *batch(), use_reentrant=False, context_fn=policy).backward()
            optimizer.step(), optimizer.zero_grad()
        return model, len(calls)

    alone, calls = run()
    with watch() as watcher:
        watched, watched_calls = run()
    assert are_identical(alone, watched) and calls == watched_calls == 8
    assert any("The gain is not measured" in note for note in watcher.result().notes)


# On a GPU, each of these makes the host wait for the device.
WAITING_METHODS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
WAITING_METHODS |= {"__array__", "__format__"}
WAITING_OPERATIONS = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "unique",
    "bincount",
)


@pytest.mark.parametrize("options", [{"dropout": 0.0}, {"dropout": 0.1, "reentrant": False}])
def test_no_call_would_make_the_host_wait_and_numbers_come_in_bulk(monkeypatch, options):
    waits = collections.Counter()

    def note(name):
        frames = (frame.f_code for frame, _ in traceback.walk_stack(None))
        ours = [code for code in frames if "/normlab/" in code.co_filename.replace("\\", "/")]
        ours = [
            code.co_qualname.split(".<")[0].split(".")[-1]
            for code in ours
            if "tests" not in code.co_filename
        ]
        waits.update([(ours[0], name)] if ours and ours[0] not in ("_backward", "_clip") else [])

    class Operations(internals.DispatchMode):
        def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
            indices = args[1] if func.__name__.startswith("index.") else ()
            is_masked = any(each is not None and each.dtype == torch.bool for each in indices)
            if is_masked or func.__name__.lstrip("_").startswith(
                tuple(name.lstrip("_") for name in WAITING_OPERATIONS)
            ):
                note(func.__name__)
            return func(*args, **kwargs or {})

    for name in WAITING_METHODS:
        original = getattr(torch.Tensor, name)
        heard = functools.partialmethod(
            lambda t, n, f, *a, **k: note(n) or f(t, *a, **k), name, original
        )
        monkeypatch.setattr(torch.Tensor, name, heard)
    monkeypatch.setattr(internals, "_disable_current_modes", contextlib.nullcontext)
    with watch() as watcher, Operations():
        train(*fresh(GOOD_RATE, depth=2, **options), 32, passes=2, dtype=torch.float16)
    # A random state and the courier's copies are on the host already.
    fetches = waits.pop(("collect", "numpy"))
    assert set(waits) == {("_random_state", "numpy")} and watcher.result().steps >= 28
    assert fetches <= 32 / 2


def test_numbers_still_under_way_are_not_waited_for():
    class Event:
        has_arrived = False

        def query(self):
            return self.has_arrived

        def synchronize(self):
            raise AssertionError("waited")

    mail, delivered, event = courier.Courier(), [], Event()
    for number in range(3):
        mail.post({"a": torch.tensor(number), "b": torch.ones(2, 2)}, delivered.append)
    mail.send()
    mail._under_way[0][2].append(event)
    mail.collect()
    assert delivered == []
    event.has_arrived = True
    mail.collect()
    assert [(each["a"], each["b"].shape) for each in delivered] == [(n, (2, 2)) for n in range(3)]


def test_nothing_is_added_to_a_cuda_graph_that_is_being_captured(monkeypatch):
    class Count(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, _types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    def captured(watcher):
        model, optimizers = fresh(depth=2)
        with watcher, monkeypatch.context() as patch:
            train(model, optimizers, 3)
            patch.setattr(internals, "is_capturing", lambda: True)
            with Largest(), Count() as count:
                train(model, optimizers, 1)
        return count.calls

    assert captured(contextlib.nullcontext()) == captured(watcher := watch())
    assert watcher.result().steps == 3 and "CUDA graph" in watcher.result().notes[0]


@posix_only
@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("live.runs.read_loss", {}),
        ("probe.recorder.sample", {}),
        ("probe.attention._sampled", {}),
        ("live.capture.Call.repeat", {"replay": True}),
        ("live.capture.Call.repeat", {"auto_warmup": True}),
        ("live.states.States.keep", {"rescue": True}),
    ],
)
def test_an_exception_of_a_signal_handler_reaches_the_script(monkeypatch, place, options):
    class PreemptedError(RuntimeError):
        pass

    def handler(*_):
        raise PreemptedError

    monkeypatch.setattr(f"normlab.{place}", lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(PreemptedError), watch(**options):
            train(*fresh(depth=2), 2)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("place", ["normlab.live.runs.read_loss", "normlab.probe.recorder.sample"])
def test_a_fault_of_the_watchers_own_is_said_once_and_training_goes_on(monkeypatch, capsys, place):
    monkeypatch.setattr(place, lambda *_: 1 / 0)
    alone, watched = fresh(depth=2), fresh(depth=2)
    with watch():
        torch.manual_seed(0), train(*watched, 6)
    torch.manual_seed(0), train(*alone, 6)
    assert are_identical(alone[0], watched[0])
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def small_classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def test_stop_leaves_a_run_that_skips_one_nan_update():
    model, optimizer = small_classifier()
    with watch(stop=True) as watcher:
        for step in range(50):
            for part in range(32):
                x = torch.randn(4, 16)
                factor = float("nan") if (step, part) == (40, 3) else 1 / 32
                (cross_entropy(model(x), x[:, :4].argmax(1)) * factor).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
    result = watcher.result()
    assert (result.ending, result.status, result.steps) == ("finished", "learning", 49)
    assert [(each["step"], each["until"]) for each in result.findings] == [(41, 41)]


@pytest.mark.parametrize("by_hand", [False, True])
def test_stop_leaves_a_second_phase_with_a_larger_loss(by_hand):
    model, optimizer = small_classifier()
    with watch(stop=True) as watcher:
        for step in range(400):
            y = (x := torch.randn(32, 16))[:, :4]
            if step < 100:
                loss = cross_entropy(model(x), y.argmax(1))
            else:
                loss = mse_loss(model(x), 5 * y, reduction="sum")
                loss = (model(x) - 5 * y).square().sum() if by_hand else loss
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
    assert (watcher.result().ending, codes(watcher)) == ("finished", [])


def test_a_frozen_encoder_keeps_its_fast_path():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
            self.body = nn.TransformerEncoder(layer, 2).requires_grad_(False).eval()
            self.head = nn.Linear(16, 4)

        def forward(self, x):
            padding = torch.arange(6) >= torch.tensor([[4], [6], [5]])
            return self.head(self.body(x, src_key_padding_mask=padding))

    def run():
        torch.manual_seed(0)
        model = Tagger()
        optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
        for _ in range(10):
            model(torch.randn(3, 6, 16)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return model

    with watch() as watcher:
        watched = run()
    assert are_identical(run(), watched) and codes(watcher) == []


class Strict(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "config",
    [torch, types.SimpleNamespace(of=sys.modules), Strict()],
    ids=["module", "namespace", "strict"],
)
def test_any_other_argument_of_the_model_is_harmless(config):
    class Configured(nn.Linear):
        def forward(self, x, _config):
            return super().forward(x)

    model = Configured(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch() as watcher:
        for _ in range(3):
            model(torch.randn(8, 4), config).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert watcher.result().steps == 3


def test_a_model_can_be_saved_after_ctrl_c_in_its_forward_pass():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, optimizers = fresh(depth=2)
    with watch():
        with pytest.raises(KeyboardInterrupt), model.head.register_forward_pre_hook(interrupt):
            train(model, optimizers, 1)
        saved = pickle.dumps(model)
    assert b"normlab" not in saved and pickle.loads(saved)(batch()[0]).shape == (8, 8, 32)


def test_models_that_train_in_threads_are_not_disturbed():
    with watch() as watcher, ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(train, *fresh(depth=2), 12) for _ in range(3)]
        assert [len(each.result()) for each in runs] == [12] * 3
    assert 0 < watcher.result().steps <= 12 and "has ended" not in str(watcher.result().notes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_flex_attention_runs_no_more_often_and_gives_the_same_weights():
    flex = pytest.importorskip("torch.nn.attention.flex_attention").flex_attention

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 16)

        def forward(self, x):
            heads = self.norm(x).detach()[:, None]  # it has no backward pass on a CPU
            calls.append(1)
            return x + self.mix(flex(heads, heads, heads)[:, 0])

    def run():
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(torch.randn(2, 16, 16)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return model

    calls = []
    with watch() as watcher:
        watched = run()
    assert len(calls) == 8 and are_identical(run(), watched) and watcher.result().steps == 4
