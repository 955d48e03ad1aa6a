"""Models and loops of unusual build are measured all the same."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from watched import BAD_RATE, GOOD_RATE, Model, batch, codes, fresh, loss_of, only, train, watch

import normlab

pytestmark = pytest.mark.slow

TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
TEXT |= {"num_hidden_layers": 2, "num_key_value_heads": 2}


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_local_experts=2, output_router_logits=True)
    model = transformers.MixtralForCausalLM(config)
    return model, lambda tokens: model(tokens, labels=tokens).loss


def llava():
    vision = transformers.CLIPVisionConfig(**TEXT | {"image_size": 4, "patch_size": 2})
    text = transformers.LlamaConfig(**TEXT | {"vocab_size": 33})
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=32)
    model = transformers.LlavaForConditionalGeneration(config)

    def loss(tokens):
        tokens = torch.cat([torch.full((8, 4), 32), tokens], 1)
        return model(tokens, torch.randn(8, 3, 4, 4), labels=tokens).loss

    return model, loss


def head_on_hidden_states():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = transformers.LlamaModel(transformers.LlamaConfig(**TEXT))
            self.head = nn.Linear(16, 32)

        def forward(self, tokens):
            return self.head(self.body(tokens, output_hidden_states=True).hidden_states[-2])

    model = Tagger()
    return model, lambda tokens: loss_of(model(tokens), tokens)


@pytest.mark.parametrize("build", [mixtral, llava, head_on_hidden_states])
def test_outputs_that_transformers_collects_by_hooks_are_there_in_a_replay(build):
    torch.manual_seed(0)
    model, loss = build()
    optimizer = torch.optim.AdamW(model.parameters(), GOOD_RATE)
    warmup = normlab.AutoWarmup(optimizer, model)
    with watch() as passive, watch(replay=True) as replaying:
        for _ in range(10):
            loss(batch()[0]).backward()
            optimizer.step(), optimizer.zero_grad()
    assert warmup.fallback is None and not any("replayed" in n for n in replaying.result().notes)
    assert passive.result().signal > 0.01 and replaying.result().signal > 0.01


@pytest.mark.parametrize("frees_gradients", [False, True], ids=["master weights", "as in ZeRO-2"])
def test_an_optimizer_of_master_weights_counts_and_is_no_fault(frees_gradients):
    model = fresh()[0]
    masters = {weight: weight.detach().clone() for weight in model.parameters()}
    halves = [*masters.values()][::2], [*masters.values()][1::2]
    optimizer = torch.optim.AdamW([{"params": half} for half in halves], BAD_RATE, (0.9, 0.95))

    def move_gradient(weight):
        masters[weight].grad, weight.grad = weight.grad / 4096, None

    for weight in masters if frees_gradients else ():
        weight.register_post_accumulate_grad_hook(move_gradient)
    with watch() as watcher:
        for _ in range(40):
            tokens, targets = batch()
            (loss_of(model(tokens), targets) * 4096).backward()  # a loss scale of its own
            for weight in () if frees_gradients else masters:
                move_gradient(weight)
            for half in halves:  # DeepSpeed steps once for each group
                optimizer.param_groups[:] = [optimizer.param_groups[0] | {"params": half}]
                optimizer.step()
            for weight, master in masters.items():
                weight.data.copy_(master)
    result = watcher.result()
    assert (result.steps, codes(watcher)) == (40, ["signal-lost"])
    assert 2 < result.readings[-1]["loss"] < 4


def test_an_update_inside_the_backward_pass_is_one_step():
    model = fresh()[0]
    optimizers = {w: torch.optim.AdamW([w], BAD_RATE, (0.9, 0.95)) for w in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(
            lambda own: optimizers[own].step() or optimizers[own].zero_grad()
        )
    with watch() as watcher:
        train(model, [], 24)
    assert (watcher.result().steps, codes(watcher)) == (24, ["signal-lost"])


@pytest.mark.parametrize(("rate", "status"), [(20, "collapsed"), (1, "learning")])
def test_updates_written_by_hand_are_judged(rate, status):
    model = fresh(dropout=0.0)[0]
    with watch() as watcher:
        for _ in range(100):
            tokens, targets = batch(16)
            loss_of(model(tokens), targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-rate)
                weight.grad.data.zero_()
    result = watcher.result()
    assert (result.steps, result.status) == (100, status)
    assert "The rate is not measured: the weights are updated by hand." in result.notes


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_is_watched_and_rescued():
    torch.manual_seed(0)
    model = torch.jit.script(nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)))
    with watch(rescue=True) as watcher:
        train(model, [torch.optim.AdamW(model.parameters(), BAD_RATE)], 40)
    result = watcher.result()
    assert (result.steps, result.status) == (40, "learning") and "Rescue keeps" in result.notes[0]


@pytest.mark.parametrize("option", ["rescue", "replay", "auto_warmup"])
def test_a_lazy_layer_that_never_runs_is_passed_over(option):
    model = fresh(depth=2)[0]
    model.spare, model.blocks[0].spare = nn.LazyLinear(4), nn.LazyLinear(4)
    with watch(**{option: True}) as watcher:
        train(model, [torch.optim.SGD(model.parameters(), 0.1)], 40)
    result = watcher.result()
    assert "uninitialized" not in str(result.notes) and "could not" not in str(result.notes)
    assert result.steps == 40 and result.findings == [] and result.readings[-1]["update"][0] > 0


@pytest.mark.parametrize("change", ["freeze a layer", "freeze a block", "widen"])
def test_weights_may_change_just_after_a_reading(change):
    def updates(after_step):
        model = fresh(depth=2)[0]
        with watch() as watcher:
            optimizers = [torch.optim.SGD(model.parameters(), 0.1)]
            train(model, optimizers, 6, after_step=lambda n: n == 4 and after_step(model.blocks[0]))
        return {each["step"]: each["update"] for each in watcher.result().readings}

    def changed(block):
        if change == "widen":
            block.linear1, block.linear2 = nn.Linear(16, 24), nn.Linear(24, 16)
        else:
            (block if change == "freeze a block" else block.linear1).requires_grad_(False)

    (first, second), found = updates(lambda _: None)[4], updates(changed)
    assert found[4] == [None if change == "widen" else first, second] and found[6][1] > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_graphs_edges_are_not_taken_for_its_examples(sparse):
    class OnGraph(nn.Sequential):
        def forward(self, edges, nodes):
            return super().forward(edges @ nodes)

    torch.manual_seed(0)
    model = OnGraph(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    warmup = normlab.AutoWarmup(optimizer, model, progress=False)
    with watch() as watcher:
        for _ in range(10):
            model(sparse(torch.eye(8)), torch.randn(8, 4)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert warmup.fallback is None and watcher.result().signal > 0.1
    assert "could not be measured" not in str(watcher.result().notes)


def test_blocks_in_a_module_dict_are_found():
    class Titan(Model):
        def forward(self, tokens):
            x = self.embedding(tokens)
            for block in self.blocks.values():
                x = block(x)
            return self.head(x)

    model = Titan()
    model.blocks = nn.ModuleDict({str(n): block for n, block in enumerate(model.blocks)})
    with watch() as watcher:
        train(model, [torch.optim.AdamW(model.parameters(), BAD_RATE)], 24)
    assert "blocks 1 to 6, which are post-norm" in only(watcher, "signal-lost")


def test_a_cached_contrastive_loss_counts_once_and_its_blocks_too():
    class CachedLoss(nn.Module):
        """Backpropagates to the embeddings first, and through the model inside the real pass."""

        def __init__(self, model):
            super().__init__()
            self.model, self.blocks = model, model.blocks

        def forward(self, tokens):
            with torch.no_grad():
                cached = self.model(tokens).mean(1)
            loss = functional.cross_entropy(cached.requires_grad_(), tokens[:, 0])
            loss.backward()

            def through_model(_gradient):
                with torch.enable_grad():
                    (self.model(tokens).mean(1) * cached.grad).sum().backward()

            (loss := loss.detach().requires_grad_()).register_hook(through_model)
            return loss

    model, [optimizer] = fresh(GOOD_RATE, dropout=0.0)
    cached, losses = CachedLoss(model), []
    with watch() as watcher:
        for _ in range(4):
            (loss := cached(batch()[0])).backward()
            optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    result = watcher.result()
    assert (len(result.blocks), result.steps) == (6, 4)
    assert result.readings[-1]["loss"] == pytest.approx(sum(losses[2:]) / 2)


class Deaf(nn.Module):
    """It reads only its positions, with blocks of its own that have the examples on any axis."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 16)

        def forward(self, x):
            heads = self.mix(self.norm(x)).view(len(x), -1, 2, 8).permute(1, 2, 0, 3)
            mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            return x + mixed.permute(2, 0, 1, 3).reshape(x.shape)

    def __init__(self, hears):
        super().__init__()
        self.hears, self.words, self.places = hears, nn.Embedding(32, 16), nn.Embedding(8, 16)
        self.blocks, self.head = nn.Sequential(self.Block(), self.Block()), nn.Linear(16, 32)

    def forward(self, tokens):
        places = self.places.weight.view(8, *[1] * (tokens.ndim - 1), 16)
        return self.head(self.blocks(self.hears * self.words(tokens) + places))


@pytest.mark.parametrize("shape", [(8, 6), (8, 8), (8,)], ids=["time first", "square", "packed"])
@pytest.mark.parametrize("hears", [0, 1])
def test_positions_count_as_neither_signal_nor_gain(shape, hears):
    torch.manual_seed(0)
    model = Deaf(hears)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch() as watcher:
        for _ in range(80):
            for _ in range(4 if len(shape) == 1 else 1):
                tokens = torch.randint(8, shape)
                labels = tokens + 8 * (torch.arange(8) // 2).view(8, *[1] * (len(shape) - 1))
                functional.cross_entropy(model(tokens).flatten(0, -2), labels.flatten()).backward()
            optimizer.step(), optimizer.zero_grad()
    last = watcher.result().readings[-1]
    assert (last["signal"][-1] > 0.01, watcher.status == "learning") == (hears, hears)


def test_an_optimizer_with_state_of_its_own_and_its_own_warmup_is_read():
    class OwnWay(torch.optim.AdamW):
        """Keeps a counter as MADGRAD does, and warms up as a schedule-free optimizer does."""

        def step(self):
            self.state["k"] = self.state.get("k", torch.zeros(())) + 1
            [group] = self.param_groups
            peak, group["lr"] = group["lr"], group["lr"] * min(1, self.state["k"].item() / 4)
            super().step()
            group["lr"], group["scheduled_lr"] = peak, group["lr"]

    model = fresh()[0]
    with watch() as watcher:
        train(model, [OwnWay(model.parameters(), 0.1)], 24)
    assert "The rate rose to 0.1 over 4 steps" in only(watcher, "signal-lost")
