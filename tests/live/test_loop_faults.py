"""Each fault of a loop gets its code, and the loop that follows the remedy learns."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from watched import codes, only, watch

pytestmark = pytest.mark.slow


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))


def classify(*faults, steps=140):
    torch.manual_seed(0)
    x = torch.randn(320 * 16, 8)
    y = x[:, :4].argmax(1)
    order = y.argsort() if "sorted" in faults else torch.arange(len(y))
    x, y = x[order], y[torch.randperm(len(y)) if "shuffled apart" in faults else order]
    x = x + 2000 * ("offset" in faults)
    model = Classifier().to(torch.float16 if "float16" in faults else torch.float32)
    eps = 1e-4 if "larger eps" in faults else 1e-8
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=eps)
    with watch() as watcher:
        for step in range(steps):
            if "counts epochs" in faults or "counts steps" in faults:
                count = step // 50 if "counts epochs" in faults else step
                optimizer.param_groups[0]["lr"] = 1e-6 * (1 + count) ** 2
            for rows in (torch.arange(16) + 16 * step).split(8):
                labels = y[rows].where(torch.tensor("all ignored" not in faults), -100)
                if "clears each part" in faults:
                    optimizer.zero_grad()
                logits = model(x[rows].to(model[0].weight.dtype)).float()
                functional.cross_entropy(logits / 100 ** ("float16" in faults), labels).backward()
            if "clips late" not in faults:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if "clips late" in faults:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if "clears only the body" in faults:
                model[0].zero_grad()
            elif "never clears" not in faults:
                optimizer.zero_grad(set_to_none="clears in place" not in faults)
            if step == 20:
                model.train("left in eval" not in faults)
    return watcher


@pytest.mark.parametrize(
    ("fault", "code", "remedy"),
    [
        ("never clears", "gradients-pile-up", "optimizer.zero_grad() after optimizer.step()"),
        ("clears only the body", "gradients-pile-up", "optimizer.zero_grad()"),
        ("clears each part", "gradients-dropped", "not for each micro-batch"),
        ("clips late", "gradients-dropped", "between loss.backward() and optimizer.step()"),
        ("sorted", "labels-sorted", "shuffle=True"),
        ("all ignored", "labels-missing", "Print one batch's labels"),
        ("offset", "input-scale", "(x - x.mean(0)) / x.std(0)"),
        ("counts epochs", "rate-stuck", "the step's number"),
    ],
)
def test_a_fault_is_named_first_and_the_status_agrees(fault, code, remedy):
    watcher = classify(fault)
    first = watcher.result().findings[0]
    assert (first["code"], first["until"]) == (code, None) and remedy in first["remedy"]
    assert watcher.status in ("failing", "collapsed")


@pytest.mark.parametrize("spelling", [(), ("clears in place",), ("counts steps",)])
def test_the_loop_with_every_remedy_learns_and_hears_nothing(spelling):
    watcher = classify(*spelling)
    assert (watcher.status, codes(watcher)) == ("learning", [])


def test_labels_shuffled_apart_from_their_inputs():
    watcher = classify("shuffled apart", steps=300)
    assert "shuffle both" in only(watcher, "labels-unrelated") and watcher.status == "failing"


def test_eval_mode_is_a_note():
    watcher = classify("left in eval")
    assert "Since step 22" in only(watcher, "eval-mode") and watcher.status == "learning"


def test_float16_weights_under_adam_are_told_of_its_eps():
    assert "eps=1e-4" in only(classify("float16", steps=8), "non-finite")
    assert codes(classify("float16", "larger eps", steps=40)) == []


@pytest.mark.parametrize(
    ("shift", "is_causal", "expected"),
    [(0, True, ["labels-leak"]), (1, False, ["labels-leak"]), (1, True, [])],
    ids=["unshifted", "no causal mask", "sound"],
)
def test_labels_that_can_be_read_off_the_input(shift, is_causal, expected):
    class Predictor(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places, self.head = (
                nn.Embedding(8, 32),
                nn.Embedding(6, 32),
                nn.Linear(32, 8),
            )
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True, norm_first=True)
                for _ in range(2)
            )

        def forward(self, ids):
            x = self.words(ids) + self.places.weight
            for block in self.blocks:
                x = block(x, torch.ones(6, 6).triu(1).bool() if is_causal else None)
            return self.head(x)

    torch.manual_seed(0)
    model = Predictor()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch() as watcher:
        for _ in range(100):
            ids = torch.randint(2, (16, 6)).cumsum(1).add(torch.randint(8, (16, 1))) % 8
            logits = model(ids)[:, : 6 - shift]
            functional.cross_entropy(logits.flatten(0, 1), ids[:, shift:].flatten()).backward()
            optimizer.step(), optimizer.zero_grad()
    assert codes(watcher) == expected


@pytest.mark.parametrize("method", ["adversarial", "sharpness-aware"])
def test_a_first_pass_that_is_meant_to_be_cleared_is_not_dropped(method):
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch() as watcher:
        for _ in range(60):
            x = torch.randn(16, 8, requires_grad=method == "adversarial")
            labels = x[:, :4].argmax(1)
            functional.cross_entropy(model(x), labels).backward()
            shifts = {w: 0.1 * w.grad * (method != "adversarial") for w in model.parameters()}
            x = x.detach() + (0.01 * x.grad.sign() if x.requires_grad else 0)
            for sign in (1, -1):
                for weight, shift in shifts.items():
                    weight.data += sign * shift
                if sign == 1:
                    optimizer.zero_grad()
                    functional.cross_entropy(model(x), labels).backward()
            optimizer.step(), optimizer.zero_grad()
    assert (watcher.status, codes(watcher)) == ("learning", [])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [0.0, 1e-8, 1e-3])
def test_still_weights_or_random_labels_are_never_learning(rate, seed):
    torch.manual_seed(seed)
    model, statuses = Classifier(), set()
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    with watch() as watcher:
        for _ in range(200):
            x, skewed = torch.randn(8, 8), torch.tensor([0.7, 0.1, 0.1, 0.1]).multinomial(8, True)
            if rate < 1e-3:
                functional.mse_loss(model(x), x[:, :4]).backward()
            else:
                functional.cross_entropy(model(x), skewed).backward()
            optimizer.step(), optimizer.zero_grad(), statuses.add(watcher.status)
    assert "learning" not in statuses and codes(watcher) == ["rate-stuck"] * (rate < 1e-3)


def test_a_policy_gradient_is_unknown_and_hears_nothing(capsys):
    torch.manual_seed(0)
    model = Classifier()
    model[2].p = 0.0
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch():
        for _ in range(464):
            policy = torch.distributions.Categorical(logits=model(x := torch.randn(16, 8)))
            rewards = ((actions := policy.sample()) == x[:, :4].argmax(1)).float()
            (-policy.log_prob(actions) * (rewards - rewards.mean())).mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert capsys.readouterr().err == "normlab: unknown after 464 steps.\n"


def test_a_batch_of_one_says_nothing_about_the_inputs_scale():
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with watch() as watcher:
        for _ in range(140):
            x = torch.randn(1, 8)
            functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step(), optimizer.zero_grad()
    assert (watcher.status, codes(watcher)) == ("plateau", [])


@pytest.mark.parametrize("lookup", [nn.Embedding, nn.EmbeddingBag])
def test_ids_have_no_scale_however_they_are_looked_up(lookup):
    torch.manual_seed(0)
    model = nn.Sequential(lookup(5000, 8), Classifier())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with watch() as watcher:
        for _ in range(140):
            ids = torch.randint(5000, (16, 1))
            logits = model(ids[:, 0] if lookup is nn.Embedding else ids)
            functional.cross_entropy(logits, ids[:, 0] % 4).backward()
            optimizer.step(), optimizer.zero_grad()
    assert (watcher.status, codes(watcher)) == ("plateau", [])
