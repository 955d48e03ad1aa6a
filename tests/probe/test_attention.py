import math

import pytest
import torch
import transformers
from torch import nn
from watched import snapshot_of

from normlab.probe.blocks import find_blocks


def entropy(weights):
    return torch.special.entr(weights).sum(-1).mean().item()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_fused_attention_reads_as_the_weights_that_transformers_returns(kind):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, num_hidden_layers=2, initializer_range=0.3, **shape
    )
    torch.manual_seed(0)
    model, tokens = transformers.AutoModel.from_config(config).eval(), torch.randint(50, (2, 12))
    snapshots = []
    for implementation in ("sdpa", "eager"):
        model.set_attn_implementation(implementation)
        snapshots.append(snapshot_of(model, find_blocks(model), tokens))
    output = model(tokens, output_attentions=True)
    fused, eager = snapshots
    assert fused.entropy == pytest.approx([*map(entropy, output.attentions)], rel=1e-4)
    assert fused.logit == pytest.approx(eager.logit, rel=1e-4) and min(fused.logit) > 1


def test_torchs_layer_is_read_where_it_would_take_its_fast_path():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x, mask = 3 * torch.randn(2, 6, 16), nn.Transformer.generate_square_subsequent_mask(6)
    weights = layer.self_attn(x, x, x, attn_mask=mask, average_attn_weights=False)[1]
    assert snapshot_of(layer, [layer], x, mask).entropy == pytest.approx(
        [entropy(weights)], rel=1e-4
    )
    assert entropy(weights) < math.log(6) / 2
