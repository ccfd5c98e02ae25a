"""The training contestants. All have the same sizes, dropout sites, precision, text and token budget."""

import itertools
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from t2t_jax import Config, import_model, load_config, pad, prepare
from t2t_jax.data.prepared import Prepared
from t2t_jax.data.store import TokenStore, write_store

Round = Callable[[], dict[str, Any]]
TINY = ["model.num_layers=4", "model.d_model=128", "model.d_ff=256", "model.num_heads=4", "model.dropout=0.3"]
LORA_RANK = 8
MULTI30K = ["data.dataset=multi30k", "data.max_length=64", "train.shard_optimizer=false"]
WORKS = {  # preset, overrides, steps a round
    "train_tiny": ("base_ende", [*MULTI30K, *TINY, "vocab.size=8000", "train.batch_tokens=2048"], 6),
    "train_base": ("base_ende", [*MULTI30K, "train.batch_tokens=1024"], 1),
    "train_lora": ("finetune", ["data.dataset=multi30k", "data.max_length=64", "train.batch_tokens=1024"], 2),
    "gpu_base": ("base_ende", ["model.dtype=bfloat16"], 20),
    "gpu_base_fast": ("base_enfr_fast", ["model.dtype=bfloat16"], 20),
    "gpu_big": ("big_ende", ["model.dtype=bfloat16"], 10),
}


def _setting(work: str, args: Namespace) -> tuple[Config, TokenStore, int]:
    preset, overrides, steps = WORKS[work]
    config, folder = load_config(preset, overrides), Path(tempfile.mkdtemp())
    if work.startswith("gpu"):  # random ids, with WMT's spread of lengths
        rng = np.random.default_rng(0)
        lengths = np.clip(rng.gamma(3, 10, 50_000) * rng.normal(1, 0.1, (2, 50_000)), 2, 256).astype(int)
        write_store(
            folder, config.vocab.size, [[[rng.integers(2, config.vocab.size, n) for n in side] for side in lengths]]
        )
        return config, TokenStore.open(folder, config.vocab.size), steps
    if work == "train_lora":  # Our weights are random, which changes no cost.
        start = import_model(args.t5, langs="en-de")
        start.save(folder / "start")
        prepare(
            config.replace({"data.langs": "en-de"}), folder / "run", data_dir=args.data_dir, init_from=folder / "start"
        )
        settings = {f"model.{key}": value for key, value in start.config.model.model_dump().items()}
        config = config.replace(settings | {"vocab.size": len(start.vocabulary), "train.lora_rank": LORA_RANK})
        return config, Prepared(folder / "run" / "data").open_store(), steps
    prepare(config.replace({"vocab.size": 8000}), folder, data_dir=args.data_dir)
    return config, Prepared(folder / "data").open_store(), steps


def _flops_per_token(config: Config) -> int:
    """Six for each weight in a matrix product: no credit for attention scores or for padding."""
    model = config.model
    return 6 * model.d_model * (model.num_layers * (12 * model.d_model + 4 * model.d_ff) + config.vocab.size)


def t2t_jax(work: str, args: Namespace, kernels: dict[str, Any] | None = None) -> Round:
    import jax

    from t2t_jax.data.packing import Cursor, batches
    from t2t_jax.devices import parallel
    from t2t_jax.devices.hardware import memory_limit
    from t2t_jax.training.launches import launches_ahead
    from t2t_jax.training.layout import choose_layout, settle_for_devices
    from t2t_jax.training.loss_scale import first_scale
    from t2t_jax.training.update import build_training

    config, store, steps = _setting(work, args)
    config, device = settle_for_devices(config.replace(kernels or {})), jax.devices()[0]
    layout = choose_layout(config, config.vocab.size, 1, memory_limit(device), device.platform)
    mesh = parallel.make_mesh([device])
    training = build_training(config, config.vocab.size, mesh, layout.micro_batches)
    stream = batches(store, config.data.row_lengths, config.rows_per_update, 0, Cursor(), range(layout.device_rows))
    ready, state = iter(list(itertools.islice(stream, steps * (1 + args.rounds)))), training.start(None)
    scale = first_scale(config.model)

    def one_round() -> dict[str, Any]:
        nonlocal state, scale
        counts = []
        for batch, _ in itertools.islice(ready, steps):
            state, sums, scale = training.step(state, parallel.from_hosts(batch, mesh), scale)
            counts.append(sums.tokens)
            jax.block_until_ready(counts[: len(counts) - launches_ahead(device.platform)])  # as the training loop does
        jax.block_until_ready(state)
        figures = {"tokens": sum(map(float, counts)), "flops_per_token": _flops_per_token(config)}
        return figures | {"peak_device_mb": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) >> 20}

    return one_round


def t2t_jax_cudnn(work: str, args: Namespace) -> Round:
    """Without our own kernels."""
    return t2t_jax(work, args, {"model.attention_kernel": "cudnn", "model.fused_kernels": ()})


def _bucketed(store: TokenStore, budget: int) -> Iterator[list[np.ndarray]]:
    """Batches of like lengths in a random order, padded with -1 to at most `budget` tokens a side."""
    lengths = np.array([np.diff(offsets) for offsets in store.offsets])
    groups: list[list[int]] = [[]]
    for pair in np.lexsort((*lengths, lengths.max(axis=0))):
        if (len(groups[-1]) + 1) * lengths[:, pair].max() > budget:
            groups.append([])
        groups[-1].append(pair)
    for group in itertools.cycle(np.random.default_rng(0).permutation(len(groups))):
        sides = zip(store.ids, store.offsets, strict=True)
        padded = (pad([ids[offsets[i] : offsets[i + 1]] for i in groups[group]]) for ids, offsets in sides)
        yield [np.where(side.segments, side.ids, -1) for side in padded]


def pytorch(work: str, args: Namespace) -> Round:
    """The peer on a CPU."""
    import torch
    from torch import nn

    config, store, steps = _setting(work, args)
    size = config.model
    table, positions = (nn.Embedding(config.vocab.size, size.d_model), torch.randn(256, size.d_model))
    nn.init.normal_(table.weight, std=size.d_model**-0.5)
    core = nn.Transformer(
        size.d_model, size.num_heads, size.num_layers, size.num_layers, size.d_ff, size.dropout, batch_first=True
    )
    core.encoder.norm = core.decoder.norm = None
    for module in core.modules():  # the paper has no dropout inside attention or the feed-forward block
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            module.dropout = nn.Identity()
    optimizer = torch.optim.Adam(nn.ModuleList([table, core]).parameters(), 1e-5, (0.9, 0.98), 1e-9, fused=True)

    def embed(ids: torch.Tensor) -> torch.Tensor:
        return nn.functional.dropout(
            table(ids.clamp(min=0)) * size.d_model**0.5 + positions[: ids.shape[1]], size.dropout
        )

    def loss(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        masks = {"src_key_padding_mask": source < 0, "memory_key_padding_mask": source < 0, "tgt_mask": causal}
        logits = core(embed(source), embed(target.roll(1, 1)), **masks, tgt_is_causal=True) @ table.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=-1, label_smoothing=0.1)

    ready = iter(list(itertools.islice(_bucketed(store, config.train.batch_tokens), steps * (1 + args.rounds))))

    def one_round() -> dict[str, Any]:
        tokens = 0
        for source, target in itertools.islice(ready, steps):
            optimizer.zero_grad()
            loss(torch.from_numpy(source).long(), torch.from_numpy(target).long()).backward()
            optimizer.step()
            tokens += int((target >= 0).sum())
        return {"tokens": tokens, "flops_per_token": _flops_per_token(config), "peak_device_mb": 0}

    return one_round


def peft(work: str, args: Namespace) -> Round:
    """The same adapters on transformers' T5, with dropout only where we have it."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import T5ForConditionalGeneration

    config, store, steps = _setting(work, args)
    model = T5ForConditionalGeneration.from_pretrained(args.t5)
    for name, module in model.named_modules():
        if name.endswith("Attention"):
            module.dropout = 0.0
        elif name.endswith("DenseReluDense"):
            module.dropout = torch.nn.Identity()
    model = get_peft_model(
        model, LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    ).train()
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-4, fused=True)
    ready = iter(list(itertools.islice(_bucketed(store, config.train.batch_tokens), steps * (1 + args.rounds))))

    def one_round() -> dict[str, Any]:
        tokens = 0
        for batch in itertools.islice(ready, steps):
            source, target = (torch.from_numpy(side).long() for side in batch)
            optimizer.zero_grad()
            labels = target.where(target >= 0, -100)
            model(input_ids=source.clamp(min=0), attention_mask=source >= 0, labels=labels).loss.backward()
            optimizer.step()
            tokens += int((target >= 0).sum())
        return {"tokens": tokens}

    return one_round


def pytorch_expert(work: str, args: Namespace) -> Round:
    import torch

    from benchmarks.pytorch_expert import make_update

    preset, overrides, steps = WORKS[work]
    config = load_config(preset, overrides)
    tokens = config.rows_per_update * config.data.max_length
    update = make_update(config, tokens)

    def one_round() -> dict[str, Any]:
        for _ in range(steps):
            loss = update()
        loss.item()  # waits for the device
        figures = {"tokens": steps * tokens, "flops_per_token": _flops_per_token(config)}
        return figures | {"peak_device_mb": torch.cuda.max_memory_allocated() >> 20}

    return one_round
