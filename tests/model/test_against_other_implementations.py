import pytest
import torch
import transformers
from torch import nn

from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.train.settings import resolve

pytestmark = pytest.mark.slow

VOCAB = 50
SHAPE = {"model.depth": 3, "model.width": 24, "model.heads": 3, "model.context": 10}


def scrambled(**keys):
    """A model whose gains and biases are not ones and zeros, so that mixing them up shows."""
    spec = resolve(SHAPE | {f"model.{key}": value for key, value in keys.items()}).model
    model = build_model(spec, BUILT_IN[spec.placement], torch.ones(VOCAB), seed=0)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def with_biases(pairs):
    return {f"{a}{part}": getattr(b, part) for a, b in pairs.items() for part in ("weight", "bias")}


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_block_matches_torch_in_output_and_gradient(placement):
    block = scrambled(placement=placement, biases=True).blocks[0].double()
    layer = nn.TransformerEncoderLayer(
        24, 3, 96, 0.0, "gelu", batch_first=True, norm_first=placement == "pre"
    ).double()
    ours = with_biases(
        {
            "self_attn.in_proj_": block.attention.qkv,
            "self_attn.out_proj.": block.attention.out,
            "linear1.": block.mlp.up,
            "linear2.": block.mlp.out,
            "norm1.": block.norms[0],
            "norm2.": block.norms[1],
        }
    )
    layer.load_state_dict(ours)
    x, direction = torch.randn(2, 2, 10, 24, dtype=torch.double)
    x.requires_grad_()
    mask = nn.Transformer.generate_square_subsequent_mask(10, dtype=torch.double)
    got, expected = block(x), layer(x, src_mask=mask)
    torch.testing.assert_close(got, expected)
    theirs = [layer.get_parameter(name) for name in ours]
    torch.testing.assert_close(
        torch.autograd.grad(got, [x, *ours.values()], direction),
        torch.autograd.grad(expected, [x, *theirs], direction),
    )


def test_logits_match_gpt2():
    model = scrambled(biases=True, activation="gelu-tanh")
    config = transformers.GPT2Config(
        vocab_size=VOCAB,
        n_positions=10,
        n_embd=24,
        n_layer=3,
        n_head=3,
        bos_token_id=0,
        eos_token_id=0,
    )
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    layers = {"ln_f.": model.final_norm}
    for number, block in enumerate(model.blocks):
        parts = {
            "ln_1": block.norms[0],
            "attn.c_attn": block.attention.qkv,
            "attn.c_proj": block.attention.out,
            "ln_2": block.norms[1],
            "mlp.c_fc": block.mlp.up,
            "mlp.c_proj": block.mlp.out,
        }
        layers |= {f"h.{number}.{name}.": part for name, part in parts.items()}
    weights = {name: weight.t() for name, weight in with_biases(layers).items()}
    weights |= {"wte.weight": model.embedding.weight, "wpe.weight": model.positions}
    gpt2.transformer.load_state_dict(weights)
    tokens = torch.randint(VOCAB, (2, 10))
    torch.testing.assert_close(model(tokens), gpt2(tokens).logits, atol=1e-4, rtol=1e-4)


def test_logits_of_the_llama_preset_match_llama():
    model = scrambled(preset="llama")
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=24,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=3,
        rms_norm_eps=1e-5,
    )
    llama = transformers.LlamaForCausalLM(config).eval()
    weights = {
        "model.embed_tokens": model.embedding.weight,
        "model.norm": model.final_norm.weight,
        "lm_head": model.output.weight,
    }
    for number, block in enumerate(model.blocks):
        query, key, value = block.attention.qkv.weight.chunk(3)
        parts = {
            "input_layernorm": block.norms[0].weight,
            "self_attn.q_proj": query,
            "self_attn.k_proj": key,
            "self_attn.v_proj": value,
            "self_attn.o_proj": block.attention.out.weight,
            "post_attention_layernorm": block.norms[1].weight,
            "mlp.gate_proj": block.mlp.gate.weight,
            "mlp.up_proj": block.mlp.up.weight,
            "mlp.down_proj": block.mlp.out.weight,
        }
        weights |= {f"model.layers.{number}.{name}": part for name, part in parts.items()}
    llama.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    tokens = torch.randint(VOCAB, (2, 10))
    torch.testing.assert_close(model(tokens), llama(tokens).logits, atol=1e-4, rtol=1e-4)


def test_the_2017_preset_is_a_torch_encoder_over_scaled_embeddings_and_sinusoids():
    model = scrambled(preset="2017").eval()
    tokens = torch.randint(VOCAB, (2, 10))
    angle = torch.arange(10)[:, None] / 10_000 ** (torch.arange(24) // 2 * 2 / 24)
    x = model.embedding(tokens) * 24**0.5 + torch.where(
        torch.arange(24) % 2 == 0, angle.sin(), angle.cos()
    )
    for block in model.blocks:
        x = block.norms[0](x + block.attention(x))
        x = block.norms[1](x + block.mlp.out(block.mlp.up(x).relu()))
    torch.testing.assert_close(model(tokens), x @ model.embedding.weight.T)


@pytest.mark.parametrize(
    "keys",
    [{"placement": name} for name in BUILT_IN]
    + [{"preset": "llama", "qk_norm": True}, {"preset": "2017"}, {"norm": "dyt", "qk_norm": True}],
    ids=str,
)
def test_no_token_sees_a_later_one(keys):
    model = scrambled(**keys).eval()
    tokens = torch.randint(VOCAB, (1, 10))
    changed = tokens.clone()
    changed[0, 6:] = (changed[0, 6:] + 1) % VOCAB
    assert torch.equal(model(tokens)[0, :6], model(changed)[0, :6])
    assert not torch.allclose(model(tokens)[0, 6], model(changed)[0, 6])


def test_dynamic_tanh_follows_its_equation():
    spec = resolve({"model.norm": "dyt"}).model
    norm = build_model(spec, BUILT_IN["pre"], torch.ones(VOCAB), 0).final_norm
    x = torch.randn(3, 64)
    torch.testing.assert_close(norm(x), torch.tanh(0.5 * x))


def test_qk_norm_makes_attention_blind_to_the_scale_of_each_head():
    attention = scrambled(qk_norm=True, norm="rmsnorm").blocks[0].attention
    x = torch.randn(1, 10, 24)
    before = attention(x)
    with torch.no_grad():
        attention.qkv.weight[:8] *= 7  # the first head's queries
        attention.qkv.weight[32:40] *= 3  # the second head's keys
    torch.testing.assert_close(attention(x), before, atol=1e-3, rtol=1e-3)
