"""The fast kernels against the plain model, which is the reference."""

import pytest
import torch
from helpers import built_in_trial
from torch import nn

from normlab.model import fast
from normlab.model.placements.built_in import BUILT_IN
from normlab.train import text_problems

SMALL = {"model.depth": 2, "model.width": 16, "model.context": 8, "train.steps": 8}
needs_onednn = pytest.mark.skipif(not fast.has_onednn(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def _every_kernel_on_any_cpu(monkeypatch):
    monkeypatch.setattr(text_problems, "prefers_onednn", fast.has_onednn)
    monkeypatch.setattr(fast, "_SMALLEST_PRODUCT", 0)


@needs_onednn
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 24), (24, 8), (8, 8), (1, 5), (5, 1)])
def test_a_linear_layer_and_its_gradients_are_torchs(inputs, outputs, bias):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs, bias)
    x = torch.randn(7, 3, inputs, requires_grad=True)
    upstream = torch.randn(outputs).expand(3, 7, outputs)  # neither this nor the input is dense

    def results():
        output = layer(x.transpose(0, 1))
        return output, *torch.autograd.grad(output, [x, *layer.parameters()], upstream)

    expected = results()
    fast.use_onednn(layer)
    assert "_Linear" in results()[0].grad_fn.name()
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("scale", [1, 200])
def test_the_loss_and_its_gradient_are_torchs_even_for_a_hopeless_target(scale):
    torch.manual_seed(0)
    logits, targets = (scale * torch.randn(9, 11)).requires_grad_(), torch.randint(11, (9,))
    losses = [f(logits, targets) for f in (fast.CrossEntropy.apply, nn.functional.cross_entropy)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, logits) for loss in losses))


@pytest.mark.parametrize(
    "changes",
    [{"model.placement": name} for name in BUILT_IN]
    + [
        {"model.preset": "llama", "model.qk_norm": True},
        {"model.preset": "2017", "model.output_bias": True},
        {"train.weight_decay": 0.5, "train.clip": 0.1, "train.z_loss": 0.01},
        {"train.accumulate": 3, "train.clip": 0, "train.beta2": 0.5},
    ],
    ids=str,
)
def test_fast_training_ends_at_the_plain_weights(corpus, changes):
    # A large eps keeps Adam from blowing rounding errors up where a gradient is nearly zero.
    values = SMALL | changes | {"train.eps": 1e-4}
    quick, plain = (
        built_in_trial(values | {"train.kernels": k}, corpus) for k in ("fast", "plain")
    )
    assert quick.problem.kernels.startswith("fast") and plain.problem.kernels == "plain"
    for ours, theirs in zip(quick.updates(), plain.updates(), strict=True):
        torch.testing.assert_close(ours.loss, theirs.loss)
    weights = [trial.problem.model.state_dict() for trial in (quick, plain)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_a_fast_run_resumes_bit_for_bit(corpus, tmp_path):
    def run(stop):
        trial = built_in_trial(SMALL | {"model.biases": True}, corpus)
        return trial.run("id", tmp_path / "saved", lambda *_: None, print, lambda: stop)

    undisturbed = run(stop=False)
    assert run(stop=True) is None
    resumed = run(stop=False)
    assert (resumed.resumed_from_step, resumed.loss) == (1, undisturbed.loss)
