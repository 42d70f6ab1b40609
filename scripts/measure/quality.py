"""Score a checkpoint with stock transformers, independently of uptrain."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
SPAN = 48
LONG = 4096
SOLUTIONS = 24
# In tokens. The longer quarter of the questions would take as long as all the rest.
LONGEST_QUESTION = 128
QUESTIONS_AT_ONCE = 12
# A prompt, one of its options, and what comes before the answer's letter. The second is like no drill.
LAYOUTS = {
    "mmlu": (
        "The following are multiple choice questions (with answers) about {subject}.\n\n{question}\n{options}Answer:",
        "{letter}. {option}\n",
        " ",
    ),
    "inline_mmlu": ("Problem: {question}\nCandidates:{options}\nSolution: [", " [{letter}] {option};", ""),
}
KEYS = [
    "anchor",
    "barrel",
    "candle",
    "falcon",
    "garden",
    "hammer",
    "island",
    "jacket",
    "kettle",
    "lantern",
    "marble",
    "orchard",
    "pencil",
    "quarry",
    "ribbon",
    "saddle",
    "tunnel",
    "violin",
    "window",
    "zebra",
]


def padded_attention(module, query, key, value, mask, scaling, s_aux=None, sliding_window=None, **_):
    """The fast CPU kernel needs values as wide as keys, and a latent's are not. transformers has none for sinks."""
    width = max(key.shape[-1], value.shape[-1])
    heads = (functional.pad(each, (0, width - each.shape[-1])) for each in (query, key, value))
    if sliding_window:
        mask = query.new_full([key.shape[2]] * 2, -torch.inf).tril(-sliding_window)
    output, totals = torch._scaled_dot_product_flash_attention_for_cpu(
        *heads, is_causal=True, attn_mask=mask, scale=scaling
    )
    if s_aux is not None:
        output = output * (totals - s_aux[:, None]).sigmoid()[..., None].to(output.dtype)
    return output[..., : value.shape[-1]].transpose(1, 2), None


AttentionInterface.register("padded", padded_attention)


def rows_of(text: str, tokenizer, count: int, length: int) -> torch.Tensor:
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(ids[: count * length]).view(count, length)


def perplexity(model, windows: torch.Tensor) -> float:
    losses = [model(row, labels=row, use_cache=False).loss for row in windows.split(1)]
    return round(torch.stack(losses).mean().exp().item(), 2)


def loaded(name: str | Path):
    """In bfloat16 if the weights are stored in it and that is fast."""
    is_fast = AutoConfig.from_pretrained(name).dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if is_fast else torch.float32)


@torch.no_grad()
def wikitext(name: str | Path, data_dir: Path, split: str) -> dict[str, float]:
    """Always in float32."""
    text = (data_dir / f"wikitext2/wiki.{split}.raw").read_text(encoding="utf-8")[:100_000]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return {"wikitext": perplexity(model, rows_of(text, AutoTokenizer.from_pretrained(name), 8, WINDOW))}


@torch.no_grad()
def quality(name: str | Path, data_dir: Path, split: str) -> dict[str, float]:
    scores = wikitext(name, data_dir, split)
    model, tokenizer = loaded(name), AutoTokenizer.from_pretrained(name)

    def copied(spans: torch.Tensor) -> float:
        predicted = model(spans.repeat(1, 2), use_cache=False).logits[:, SPAN:-1].argmax(-1)
        return round((predicted == spans[:, 1:]).float().mean().item(), 2)

    web = web_text(data_dir, 30)
    random_tokens = torch.randint(1000, 20_000, (3, SPAN), generator=torch.Generator().manual_seed(0))
    scores |= {
        "web": perplexity(model, rows_of(web, tokenizer, 3, WINDOW)),
        "copies_text": copied(rows_of(web[4000:], tokenizer, 3, SPAN)),
        "copies_random": copied(random_tokens),
    }
    if split == "test":
        model.config._attn_implementation = "padded"
        scores["long_web"], scores["recalled_of_20"] = at_length(model, tokenizer, web, seed=0)
        scores |= solution_losses(model, tokenizer, data_dir)
    return scores


@torch.no_grad()
def quality_at(length: int, name: str | Path, data_dir: Path) -> dict[str, float]:
    """Only the long text."""
    model = loaded(name)
    model.config._attn_implementation = "padded"
    found = at_length(model, AutoTokenizer.from_pretrained(name), web_text(data_dir, length // 128), 0, length)
    return dict(zip((f"web_at_{length}", f"recalled_of_20_at_{length}"), found, strict=True))


@torch.no_grad()
def lettered_choices(name: str | Path, data_dir: Path, count: int, layout: str = "mmlu") -> dict[str, float | str]:
    """Zero-shot MMLU on a seeded sample of its shorter test questions.

    Which were right is recorded too, so that two models can be compared question by question.
    """
    model, tokenizer = loaded(name), AutoTokenizer.from_pretrained(name)
    model.config._attn_implementation = "padded"
    prompt, each_option, gap = LAYOUTS[layout]
    questions = []
    for file in sorted(data_dir.glob("mmlu/test/*.csv")):
        subject = file.stem.removesuffix("_test").replace("_", " ")
        for question, *options, answer in csv.reader(io.StringIO(file.read_text(encoding="utf-8"))):
            listed = "".join(each_option.format(letter=a, option=b) for a, b in zip("ABCD", options, strict=True))
            text = prompt.format(subject=subject, question=question.strip(), options=listed)
            questions.append((tokenizer(text).input_ids, answer))
    asked = random.Random(0).sample([each for each in questions if len(each[0]) <= LONGEST_QUESTION], count)
    asked.sort(key=lambda each: len(each[0]))  # So that a batch needs little padding.
    letters = [tokenizer(gap + letter, add_special_tokens=False).input_ids[-1] for letter in "ABCD"]
    marks = ""
    for start in range(0, count, QUESTIONS_AT_ONCE):
        prompts, answers = zip(*asked[start : start + QUESTIONS_AT_ONCE], strict=True)
        ends, places = torch.tensor([len(ids) - 1 for ids in prompts]).unique(return_inverse=True)
        ids = pad_sequence([torch.tensor(ids) for ids in prompts], batch_first=True)
        logits = model(ids, use_cache=False, logits_to_keep=ends).logits[range(len(ids)), places]
        chosen = ["ABCD"[n] for n in logits[:, letters].argmax(-1)]
        marks += "".join(str(int(ours == right)) for ours, right in zip(chosen, answers, strict=True))
    return {f"{layout}_of_{count}": marks.count("1"), f"{layout}_marks": marks}


@torch.no_grad()
def lost_first_tokens(name: str | Path, source: str) -> int:
    """How many of every fifth token, half way up the model, have under 40% of the huge state that makes a sink."""

    def sizes(name: str | Path) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).base_model
        rows, middle = torch.arange(0, model.config.vocab_size, 5)[:, None], model.config.num_hidden_layers // 2
        states = (model(ids, output_hidden_states=True, use_cache=False).hidden_states for ids in rows.split(1024))
        found = torch.cat([each[middle].norm(dim=-1) for each in states])
        return found / found.median()

    wanted = sizes(source)
    return int(((wanted > 0.5) & (sizes(name) < 0.4 * wanted)).sum())


def web_text(data_dir: Path, documents: int) -> str:
    """Calibration reads only the start of each file."""
    with gzip.open(max(data_dir.glob("corpus/c4-*.jsonl.gz"))) as stream:
        return "\n\n".join(json.loads(line)["text"][:2000] for line in stream.readlines()[-30 - documents : -30])


def at_length(model, tokenizer, web: str, seed: int, length: int = LONG) -> tuple[float, int]:
    """One text of web prose. Codes are stated through its first half, and all are asked for at its end.

    Returns the perplexity of its second half, and how many codes were recalled.
    """

    def ids_of(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    length, chooser = min(length, model.config.max_position_embeddings), random.Random(seed)
    codes = dict(zip(KEYS, chooser.sample(range(10_000, 100_000), len(KEYS)), strict=True))
    facts = [ids_of(f"\nThe code for {key} is {code}.\n") for key, code in codes.items()]
    asked = [
        (ids_of(f"\nAs stated, the code for {key} is"), ids_of(f" {codes[key]}"))
        for key in chooser.sample(KEYS, len(KEYS))
    ]
    prose = ids_of(web)[: length - sum(map(len, facts)) - sum(len(a + b) for a, b in asked)]
    step = len(prose) // 2 // len(facts)
    parts = [part for n, fact in enumerate(facts) for part in ((prose[n * step : (n + 1) * step], -1), (fact, -1))]
    parts += [(prose[len(facts) * step :], -2)]
    parts += [part for n, (question, answer) in enumerate(asked) for part in ((question, -1), (answer, n))]
    ids, marks = torch.tensor([(token, mark) for tokens, mark in parts for token in tokens]).T
    logits = model(ids[None], use_cache=False).logits[0, :-1]
    right, late = logits.argmax(-1) == ids[1:], marks[1:] == -2
    loss = functional.cross_entropy(logits[late].float(), ids[1:][late])
    return round(loss.exp().item(), 2), sum(right[marks[1:] == n].all().item() for n in range(len(KEYS)))


def solution_losses(model, tokenizer, data_dir: Path) -> dict[str, float]:
    """Nats a token on a seeded sample of each benchmark's reference solutions."""
    sums = map(json.loads, (data_dir / "gsm8k/test.jsonl").read_text().splitlines())
    programs = map(json.loads, gzip.decompress((data_dir / "humaneval/HumanEval.jsonl.gz").read_bytes()).splitlines())
    sets = {
        "gsm8k_loss": [(f"Question: {row['question']}\nAnswer:", f" {row['answer']}") for row in sums],
        "humaneval_loss": [(row["prompt"], row["canonical_solution"]) for row in programs],
    }

    def losses(prompt: str, solution: str) -> torch.Tensor:
        ids, start = torch.tensor(tokenizer(prompt + solution).input_ids), len(tokenizer(prompt.rstrip()).input_ids)
        logits = model(ids[None, :-1], use_cache=False, logits_to_keep=len(ids) - start).logits[0]
        return functional.cross_entropy(logits.float(), ids[start:], reduction="none")

    return {
        name: round(torch.cat([losses(*pair) for pair in random.Random(0).sample(pairs, SOLUTIONS)]).mean().item(), 3)
        for name, pairs in sets.items()
    }
