"""The training benchmark's peer: the same model on `torch.nn.Transformer`, set up to be fast."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Ids = list[int]


class Peer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, width = config, config["d_model"]
        self.embedding = nn.Embedding(config["vocab_size"], width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.dropout = nn.Dropout(config["dropout"])
        self.transformer = nn.Transformer(
            width,
            config["num_heads"],
            config["num_layers"],
            config["num_layers"],
            config["d_ff"],
            dropout=0.0,
            batch_first=True,
            norm_first=config["norm"] == "pre",
        )
        # Its own `dropout` also hits attention weights and inner activations, which the paper does not.
        for name, module in self.transformer.named_modules():
            if name.endswith(("dropout1", "dropout2", "dropout3")):
                module.p = config["dropout"]
        if config["norm"] == "post":
            self.transformer.encoder.norm = self.transformer.decoder.norm = None
        angles = torch.arange(1024)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self.dropout(
            self.embedding(ids) * self.config["d_model"] ** 0.5 + self.positions[: ids.shape[1]]
        )

    def forward(self, source: torch.Tensor, shifted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        length, padding = shifted.shape[1], source == self.config["pad_id"]
        x = self.transformer(
            self.embed(source),
            self.embed(shifted),
            tgt_mask=torch.ones(length, length, dtype=torch.bool, device=source.device).triu(1),
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return nn.functional.cross_entropy(
            nn.functional.linear(x, self.embedding.weight).flatten(0, 1),
            target.flatten(),
            ignore_index=self.config["pad_id"],
            label_smoothing=self.config["label_smoothing"],
        )


def bucketed(pairs: list[tuple[Ids, Ids]], tokens: int) -> list[list[tuple[Ids, Ids]]]:
    """Pairs of like length together, at most `tokens` a side with padding, in random order."""
    batches: list[list[tuple[Ids, Ids]]] = [[]]
    for pair in sorted(pairs, key=lambda pair: (max(map(len, pair)), len(pair[1]))):
        if (len(batches[-1]) + 1) * (max(map(len, pair)) + 1) > tokens:
            batches.append([])
        batches[-1].append(pair)
    random.Random(0).shuffle(batches)
    return batches


def trainer(
    config: dict[str, Any], pairs: list[tuple[Ids, Ids]], tokens: int, precision: str, compiled: bool
) -> Callable[[int], int]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Peer(config).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, betas=(0.9, 0.98), eps=1e-9, fused=True)
    loss = torch.compile(model, dynamic=True) if compiled else model

    def padded(rows: list[Ids]) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=config["pad_id"]).to(device)

    bos, eos = [config["bos_id"]], [config["eos_id"]]
    prepared = [
        (
            padded([source + eos for source, _ in batch]),
            padded([bos + target for _, target in batch]),
            padded([target + eos for _, target in batch]),
            sum(len(target) + 1 for _, target in batch),
        )
        for batch in bucketed(pairs, tokens)
    ]
    stream = itertools.cycle(prepared)

    def train(steps: int) -> int:
        seen = 0
        for *batch, count in itertools.islice(stream, steps):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
                value = loss(*batch)
            value.backward()
            optimizer.step()
            seen += count
        value.item()  # waits for a GPU to finish
        return seen

    return train
