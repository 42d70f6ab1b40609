"""One model under evaluation. It is loaded only if it is asked something that it has never been asked before."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from transformers import PreTrainedModel

from uptrain.checkpoint.config import longest_context_of
from uptrain.checkpoint.loading import load_model, load_tokenizer
from uptrain.checkpoint.manifest import Stage, library_versions, read_manifest
from uptrain.checkpoint.reader import Checkpoint
from uptrain.checkpoint.rounding import require_roundable, rounded_cache
from uptrain.checkpoint.sizing import Size
from uptrain.data.chats import chat_text
from uptrain.errors import UserError
from uptrain.evaluation.answer_cache import AnswerCache, key_of
from uptrain.evaluation.backends import Arguments, Continuation, Harness, loss_of
from uptrain.evaluation.placement import gpus_for
from uptrain.evaluation.vllm_engine import VllmEngine, engine_arguments
from uptrain.evaluation.writing import Prompt, Writer, Written
from uptrain.runtime.folders import user_cache
from uptrain.runtime.hardware import device_name, release_memory, scoring_dtype
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import progress_bar
from uptrain.settings import EvalSettings
from uptrain.settings.rounding import Rounding


class Subject(LM):
    """To lm-eval this is one model in one process, so prompts don't depend on how many processes answer them."""

    def __init__(
        self, checkpoint: Checkpoint, settings: EvalSettings, launch: Launch, rounding: Rounding | None = None
    ) -> None:
        super().__init__()
        self.checkpoint, self.settings, self.launch, self.rounding = checkpoint, settings, launch, rounding
        self._hooks = ExitStack()
        self.tokenizer = load_tokenizer(checkpoint)
        if settings.chat_template and not self.tokenizer.chat_template:
            raise UserError(f"{checkpoint.location.name} has no chat template. Leave out --chat-template.")
        self.dtype = scoring_dtype(checkpoint.dtype, launch.device)
        self.size, self.manifest = Size.of(checkpoint.raw_config), read_manifest(checkpoint.location.folder)
        if rounding:
            require_roundable(checkpoint.location.name, self.size, checkpoint.config.is_encoder_decoder, rounding)
        self.weight_bytes = checkpoint.parameters * self.dtype.itemsize
        self.gpus = gpus_for(checkpoint.location.name, self.weight_bytes, settings, launch)
        context = longest_context_of(checkpoint.config)
        self.max_length: int = min(context, settings.vllm_args.get("max_model_len", context))

    @property
    def conversion(self) -> Stage | None:
        """The last, which gave the model its shape."""
        stages = self.manifest.stages if self.manifest else []
        return next((stage for stage in reversed(stages) if stage.command == "convert"), None)

    @cached_property
    def answers(self) -> AnswerCache:
        settings, device = self.settings, self.launch.device
        versions = library_versions("lm_eval", "tokenizers", *["vllm"] * (settings.backend == "vllm"))
        hardware = device.type if device.type == "cpu" else device_name(device)
        identity: list[object] = [self.checkpoint.fingerprint, str(self.dtype), hardware, settings.backend, versions]
        if settings.backend == "vllm":
            identity += [self.max_length, settings.vllm_args | {"gpu_memory_utilization": None}]
        identity += [self.rounding] if self.rounding else []
        return AnswerCache(settings.cache_dir or user_cache(), *identity)

    @cached_property
    def model(self) -> PreTrainedModel:
        model = load_model(self.checkpoint, self.dtype, self.launch.device, gpus=self.gpus)
        self._hooks.enter_context(rounded_cache(model, self.rounding))
        # Generation would turn NaN into a token without a word.
        model.get_output_embeddings().register_forward_hook(
            lambda _, __, logits: self._require_finite(logits.aminmax())
        )
        return model

    def unload(self) -> None:
        self._hooks.close()
        if "_vllm" in self.__dict__:
            self._vllm.close()
        for name in ("model", "_harness", "_vllm"):
            self.__dict__.pop(name, None)
        release_memory()

    def remembered(self, measure: Callable[[], Any], *question: object) -> Any:
        key = key_of(*question)
        if key not in self.answers.known:
            self.answers.add(key, measure())
        return self.answers.known[key]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        answers = [tuple(answer) for answer in self._ask("loglikelihood", [request.args for request in requests])]
        self._require_finite(answer[0] for answer in answers)
        return answers

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        answers = self._ask("loglikelihood_rolling", [request.args for request in requests])
        self._require_finite(answers)
        return answers

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._ask("generate_until", [request.args for request in requests])

    def losses(self, continuations: list[Continuation]) -> list[float]:
        return self._ask("loss", [*continuations])

    def written(self, prompts: list[Prompt]) -> list[Written]:
        """A prompt that is too long loses its start."""

        def fitted(prompt: Prompt) -> Prompt:
            room = self.max_length - prompt.answer_tokens
            return prompt if len(prompt.ids) <= room else prompt._replace(start=tuple(prompt.ids[-room:]), ending=())

        return [Written(*answer) for answer in self._ask("write", [*map(fitted, prompts)])]

    def non_finite_error(self) -> UserError:
        return UserError(f"{self.checkpoint.location.name} gives non-finite predictions. Its weights are damaged.")

    @property
    def tokenizer_name(self) -> str:
        return self.checkpoint.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return chat_text(chat_history, self.tokenizer, **options)

    def help_first_process(self) -> None:
        """What the other processes do while the first one scores this model."""
        while question := self.launch.from_main(None):
            self._answer_together(*question)

    def dismiss_helpers(self) -> None:
        self.launch.from_main(None)

    def add_partial(self, kind: str, arguments: Arguments, answer: object) -> None:
        """lm-eval calls this with each answer as it comes, so an interruption loses one batch at most."""
        if not _is_sampled(arguments):
            self.answers.add(key_of(kind, arguments), answer)

    def _require_finite(self, values: Iterable[Any]) -> None:
        if not all(map(math.isfinite, values)):
            raise self.non_finite_error()

    def _ask(self, kind: str, questions: list[Arguments]) -> list[Any]:
        keys = [key_of(kind, arguments) for arguments in questions]
        new = {n: arguments for n, arguments in enumerate(questions) if keys[n] not in self.answers.known}
        fresh = self._answer_together(*self.launch.from_main((kind, new))) if new else {}
        for number, answer in fresh.items():
            self.add_partial(kind, questions[number], answer)
        return [fresh[number] if number in fresh else self.answers.known[key] for number, key in enumerate(keys)]

    def _answer_together(self, kind: str, questions: dict[int, Arguments]) -> dict[int, Any]:
        # A question's choices, or a text's questions, share one forward pass, so they go to the same process.
        turns = {prompt: n for n, prompt in enumerate(dict.fromkeys(each[0] for each in questions.values()))}
        launch, answers = self.launch, {}
        mine = [number for number, each in questions.items() if turns[each[0]] % launch.processes == launch.rank]
        for place, answer in self._answer_alone(kind, [questions[number] for number in mine]) if mine else ():
            answers[mine[place]] = answer
            self.add_partial(kind, questions[mine[place]], answer)
        return {number: answer for share in launch.from_each(answers) for number, answer in share.items()}

    def _answer_alone(self, kind: str, questions: list[Arguments]) -> Iterator[tuple[int, Any]]:
        if kind == "loss":
            with progress_bar("Solutions", len(questions), "problems") as bar:
                for number, question in enumerate(questions):
                    yield number, loss_of(self.model, Continuation(*question))
                    bar.update()
        elif self.settings.backend == "vllm":
            yield from self._vllm.answers(kind, questions)
        elif kind == "write":
            writer, prompts = Writer(self.model, self.tokenizer), [Prompt(*each) for each in questions]
            with progress_bar("Answering", len(prompts), "questions") as bar:
                for answer in writer.answers(prompts, self.settings.batch_size):
                    yield answer
                    bar.update()
        else:
            yield from self._harness.answers(kind, questions, self.settings.batch_size)

    @cached_property
    def _harness(self) -> Harness:
        kind = "seq2seq" if self.checkpoint.config.is_encoder_decoder else "causal"
        harness = Harness(pretrained=self.model, backend=kind, tokenizer=self.tokenizer, max_length=self.max_length)
        harness.set_cache_hook(self)
        return harness

    @cached_property
    def _vllm(self) -> VllmEngine:
        self.unload()
        arguments = engine_arguments(self.settings, self.dtype, self.max_length, self.gpus, self.rounding == "fp8")
        return VllmEngine(str(self.checkpoint.location.folder), arguments)


def require_same_tokens(subjects: list[Subject], tasks: str) -> None:
    """Figures in nats a token are comparable only where the tokens are the same."""
    first, *others = subjects
    if any(subject.tokenizer.get_vocab() != first.tokenizer.get_vocab() for subject in others):
        raise UserError(f"Models with different tokenizers can't be compared by {tasks}. Set --tasks.")
    if len({subject.checkpoint.config.is_encoder_decoder for subject in subjects}) > 1:
        raise UserError(f"A decoder and an encoder-decoder can't be compared by {tasks}. Set --tasks.")


def _is_sampled(arguments: Arguments) -> bool:
    options = arguments[-1]
    return isinstance(options, dict) and bool(options.get("do_sample", options.get("temperature")))
