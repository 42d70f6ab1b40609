"""Score a checkpoint with stock transformers in float32, independently of uptrain."""

import gzip
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
SPAN = 48


@torch.no_grad()
def quality(name: str | Path, data_dir: Path, split: str) -> dict[str, float]:
    """Perplexity on WikiText-2 and on web text, and the share of a repeated span that the model predicts."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def rows(text: str, count: int, length: int) -> torch.Tensor:
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return torch.tensor(ids[: count * length]).view(count, length)

    def perplexity(windows: torch.Tensor) -> float:
        losses = [model(row, labels=row, use_cache=False).loss for row in windows.split(1)]
        return round(torch.stack(losses).mean().exp().item(), 2)

    def copied(spans: torch.Tensor) -> float:
        predicted = model(spans.repeat(1, 2), use_cache=False).logits[:, SPAN:-1].argmax(-1)
        return round((predicted == spans[:, 1:]).float().mean().item(), 2)

    wiki = (data_dir / f"wikitext2/wiki.{split}.raw").read_text(encoding="utf-8")[:100_000]
    # Calibration reads only the start of each file.
    with gzip.open(max(data_dir.glob("corpus/c4-*.jsonl.gz"))) as stream:
        web = "\n\n".join(json.loads(line)["text"][:2000] for line in stream.readlines()[-60:-30])
    random_tokens = torch.randint(1000, 20_000, (3, SPAN), generator=torch.Generator().manual_seed(0))
    return {
        "wikitext": perplexity(rows(wiki, 8, WINDOW)),
        "web": perplexity(rows(web, 3, WINDOW)),
        "copies_text": copied(rows(web[4000:], 3, SPAN)),
        "copies_random": copied(random_tokens),
    }
