"""A published language model's weights in a decoder of our layers, against `transformers`."""

import numpy as np
import torch
import transformers
from numpy.testing import assert_allclose

from keras_transformer.layers import Decoder, TokenEmbedding
from tests.pretrained.families import downloaded

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXTS = ["The capital of France is Paris, and the capital of Germany is", "def add(a, b):\n    return"]


def converted(theirs):
    config = theirs.config
    embed = TokenEmbedding(config.vocab_size, config.hidden_size, pad_id=None, scale=False)
    decoder = Decoder(
        config.num_hidden_layers,
        d_ff=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        **{"norm": "pre", "rms_norm": True, "norm_epsilon": config.rms_norm_eps},
        **{"gated": True, "activation": "silu", "use_bias": False, "kernel_initializer": "zeros"},
        **{"rotary": True, "rotary_base": 100_000},
    )
    embed.build()
    decoder.build((None, None, config.hidden_size))

    def kernel(linear):
        return linear.weight.numpy().T

    def paired(linear):
        """Llama turns a head's dimension i with i + d_k / 2, and we turn neighbours."""
        halves = kernel(linear).reshape(config.hidden_size, -1, 2, config.head_dim // 2)
        return halves.swapaxes(2, 3).reshape(config.hidden_size, -1)

    weights = [(decoder.final_norm, theirs.model.norm.weight), (embed, theirs.model.embed_tokens.weight)]
    for ours, layer in zip(decoder.layers, theirs.model.layers, strict=True):
        weights += [
            (ours.self_attention_residual.norm, layer.input_layernorm.weight),
            (ours.self_attention.query_dense, paired(layer.self_attn.q_proj)),
            (ours.self_attention.key_dense, paired(layer.self_attn.k_proj)),
            (ours.self_attention.value_dense, kernel(layer.self_attn.v_proj)),
            (ours.self_attention.output_dense, kernel(layer.self_attn.o_proj)),
            (ours.feed_forward_residual.norm, layer.post_attention_layernorm.weight),
            (ours.feed_forward.inner, kernel(layer.mlp.gate_proj)),
            (ours.feed_forward.gate, kernel(layer.mlp.up_proj)),
            (ours.feed_forward.outer, kernel(layer.mlp.down_proj)),
        ]
    for part, array in weights:
        part.set_weights([array.numpy() if torch.is_tensor(array) else array])
    return embed, decoder


def test_smollm2_gives_the_logits_of_transformers_at_once_and_through_the_cache():
    downloaded(NAME, "model.safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(
        False
    )
    long, short = transformers.AutoTokenizer.from_pretrained(NAME)(TEXTS).input_ids
    wanted = np.concatenate([theirs(torch.tensor([ids])).logits[0].numpy() for ids in (long, short)])
    embed, decoder = converted(theirs)

    # The shorter text is padded on the left, as a prompt in a batch is.
    ids = np.array([long, [0] * (len(long) - len(short)) + short], "int32")
    real = np.arange(len(long)) >= np.array([[0], [len(long) - len(short)]])
    cache, steps = decoder.new_cache(2), []
    for columns in np.split(np.arange(len(long)), [-3, -2, -1]):
        outputs, cache = decoder(embed(ids[:, columns]), mask=real[:, columns], cache=cache)
        steps.append(outputs)
    for outputs in decoder(embed(ids), mask=real), np.concatenate(steps, axis=1):
        assert_allclose(embed(outputs, reverse=True).numpy()[real], wanted, atol=1e-3, rtol=0)
