"""A Llama over bytes, and text to train it on: the source of Python's own library.

python3 llama.py STATE                   # trains for a while on one GPU, and saves the weights
python3 llama.py STATE --dump DIRECTORY  # writes tensors of each kind, for `--data FILE`
"""

from __future__ import annotations

import argparse
import os
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

HEAD = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Layers, width, hidden width, sequences in a batch, and their length.
SHAPES = {"90M": (12, 768, 2240, 8, 512), "tiny": (2, 64, 128, 2, 32)}


def make_repeatable() -> None:
    """Makes the same steps give the same bits. Call it before the GPU is used."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding."""
    speeds = 10000 ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * speeds
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm, self.norm = (
            nn.RMSNorm(width, 1e-5),
            nn.RMSNorm(width, 1e-5),
        )
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD))
        heads = heads.permute(2, 0, 3, 1, 4)
        q, k = rotate(heads[:2])
        mixed = functional.scaled_dot_product_attention(q, k, heads[2], is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: str, state: Path | None = None) -> None:
        super().__init__()
        layers, width, hidden, _, _ = SHAPES[shape]
        with torch.device(DEVICE):
            self.embedding = nn.Embedding(256, width)
            self.blocks = nn.Sequential(*(Block(width, hidden) for _ in range(layers)))
            self.norm = nn.RMSNorm(width, 1e-5)
            self.head = nn.Linear(width, 256, bias=False)
        for matrix in (p for p in self.parameters() if p.dim() == 2):
            nn.init.normal_(matrix, std=0.02)
        if state:
            self.load_state_dict(torch.load(state, map_location="cpu", mmap=True))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """The loss in predicting each byte from those before it."""
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = self.head(self.norm(self.blocks(self.embedding(batch[:, :-1]))))
        return functional.cross_entropy(
            logits.flatten(0, 1).float(), batch[:, 1:].flatten()
        )


class Text:
    def __init__(self, shape: str) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = bytearray().join(file.read_bytes() for file in files)
        self.bytes = torch.frombuffer(text, dtype=torch.uint8)
        _, _, _, self.sequences, self.length = SHAPES[shape]

    def batch(self, seed: int) -> torch.Tensor:
        windows = self.bytes.unfold(0, self.length + 1, 1)
        random = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(windows), (self.sequences,), generator=random)
        return windows[starts].to(DEVICE).long()


def gradients(model: Llama, batch: torch.Tensor) -> torch.Tensor:
    model(batch).backward()
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat


def pretrain(shape: str, steps: int, state: Path) -> None:
    model, text = Llama(shape), Text(shape)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 6e-4 * min(1, (step + 1) / 30)
        loss = model(text.batch(step))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    print(
        f"Trained for {steps} steps: the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}."
    )
    draft = state.with_suffix(".draft")
    torch.save(model.state_dict(), draft)
    draft.replace(state)


def dump(shape: str, state: Path, directory: Path) -> None:
    """Writes up to 8 MiB from the middle of the model for each kind."""
    model, text = Llama(shape, state), Text(shape)
    flats = [gradients(model, text.batch(seed)) for seed in (1 << 20, 2 << 20)]
    flats.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    slopes, others, weights = (flat[len(flat) // 2 :][: 8 << 20] for flat in flats)
    largest_tenth = slopes.abs() >= slopes.abs().quantile(0.9)
    kinds = {
        "bf16": slopes.bfloat16(),
        "bf16-in-fp32": slopes,
        "sums-of-two": slopes + others,
        "fp32": weights,
        "fp16": weights.half(),
        "fp8": (weights * (448 / weights.abs().max())).to(torch.float8_e4m3fn),
        "integers": text.bytes.int(),
        "sparse": torch.where(largest_tenth, slopes, 0),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for kind, tensor in kinds.items():
        tensor.view(torch.uint8)[: 8 << 20].cpu().numpy().tofile(
            directory / f"{kind}.bin"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("state", type=Path, help="the weights; made if missing")
    parser.add_argument("--model", choices=SHAPES, default="90M")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--dump", type=Path, metavar="DIRECTORY")
    args = parser.parse_args()
    make_repeatable()
    if not args.state.exists():
        pretrain(args.model, args.steps, args.state)
    if args.dump:
        dump(args.model, args.state, args.dump)


if __name__ == "__main__":
    main()
