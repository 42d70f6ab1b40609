"""--cache and --server, on real models' configs."""

import pytest

from uptrain.checkpoint.servers import layers_added_by_vllm, refusal
from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.recipe import Recipe
from uptrain.settings import SERVERS, ConvertSettings
from uptrain.targets.choice import candidates, chosen
from uptrain.targets.windowed import Windowed

SMOL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "intermediate_size": 8192,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rope_theta": 130000,
}
SMALL = SMOL | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
LLAMA_3 = SMOL | {"hidden_size": 4096, "num_key_value_heads": 8, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
GEMMA = SMOL | {"model_type": "gemma", "num_key_value_heads": 32, "head_dim": 64}


def choose(raw, **options):
    return chosen(Recipe().settings(ConvertSettings, {"model": "any", **options}), raw)


@pytest.mark.parametrize(
    ("raw", "cache", "server", "options"),
    [
        (SMOL, "50%", "transformers", "--latent 1856 --rope-dim 192"),
        (SMOL, "25%", "transformers", "--latent 896 --rope-dim 128"),
        (SMOL, "25%", "llama.cpp", "--groups 8"),
        (SMOL, "25%", "vllm", "--latent 512 --rope-dim 64"),
        (SMOL, "12.5%", "vllm", "--groups 4 --widen 4"),
        (SMALL, "50%", "transformers", "--latent 128 --rope-dim 64"),
        (
            SMALL | {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 896},
            "50%",
            "transformers",
            "--latent 96 --rope-dim 32",
        ),
        (LLAMA_3, "30%", "sglang", "--latent 512 --rope-dim 64"),
        (GEMMA, "25%", "transformers", "--groups 8 --widen 4"),
    ],
)
def test_the_best_shape_is_named_as_explicit_options(raw, cache, server, options):
    assert str(choose(raw, cache=cache, server=server)[0]) == options


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("share", [0.125, 0.3, 0.54])
def test_at_a_given_context_windows_compete_in_counts_that_vllm_does_not_pad(share, server):
    raw = SMOL | {"num_hidden_layers": 24}
    found = dict(candidates(ConvertSettings(model="any", cache=share, server=server, context="8k"), raw))
    if server == "sglang":
        assert not any(isinstance(target, Windowed) for target in found)
        return
    windowed = next(target for target in found if isinstance(target, Windowed))
    assert windowed.layers <= 16 and not layers_added_by_vllm(windowed.layers, 24 - windowed.layers)
    for target, converter in found.items():
        assert Size.of(converter.config()).cached_values(8192) <= share * Size.of(raw).cached_values(8192)
        assert server != "llama.cpp" or not {"widen", "latent"} & target.options.keys()
    assert (next(iter(found)) == windowed) or (share, server) != (0.54, "vllm")
    assert "window" not in choose(raw, cache=share, server=server)[0].options


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("share", [0.34, 0.5, 0.77, 1])
@pytest.mark.parametrize("raw", [SMOL, SMALL, LLAMA_3])
def test_the_choice_fits_and_loads_and_its_options_give_it_again(raw, share, server):
    target, converter = choose(raw, cache=share, server=server)
    config = converter.config()
    assert Size.of(config).cached_values(1) <= share * Size.of(raw).cached_values(1) and not refusal(server, config)
    assert choose(raw, method="fit", server=server, **target.options)[1].config() == config


@pytest.mark.parametrize(
    ("raw", "options", "cause"),
    [
        (SMOL, {"latent": 896, "server": "vllm"}, "need --latent 512 --rope-dim 64"),
        (SMOL, {"latent": 4096}, "more than the hidden size"),
        (SMALL, {"latent": 128, "rope_dim": 256}, "at most 192"),
        (SMALL, {"cache": "10%", "server": "vllm"}, r"No shape .* --groups 1 does at 33\.3%"),
        (SMALL, {"cache": "25%", "server": "llama.cpp"}, "No shape .* --latent 64 --rope-dim 32 fits and loads, but"),
        (GEMMA, {"latent": 512}, "use --cache, or --groups"),
        (GEMMA, {"groups": 8, "server": "llama.cpp"}, "not gemma"),
        (GEMMA, {"cache": "25%", "server": "llama.cpp"}, "No shape .* not gemma"),
        (SMOL, {"cache": "25%", "groups": 8}, "only one"),
        (SMOL, {"window": 512, "latent": 512}, "only one"),
        (SMOL, {"window": "16k"}, "more than the result's context"),
        (SMOL, {"window": 512, "windowed_layers": 3}, "more than the model's 2 layers"),
        (SMOL, {"groups": 8, "windowed_layers": 1}, "needs --window"),
        (GEMMA, {"window": 512}, "needs Llama's block"),
        (SMOL | {"model_type": "phi3", "partial_rotary_factor": 0.75}, {"window": 512}, "RoPE on all"),
        (SMOL, {"window": 512, "server": "sglang"}, "leave out the attention's biases"),
        (SMOL, {"cache": 25}, "less than or equal to 1"),
        (SMOL, {"latent": 512, "method": "mean"}, "needs --method fit"),
        (SMOL, {"latent": 512, "rope_dim": 63}, "must be even"),
        (SMOL, {"latent": 512, "widen": 2}, "needs --groups"),
        (SMOL, {"groups": 8, "context": "4k"}, "needs --method fit"),
    ],
)
def test_what_cannot_be_made_or_served_is_refused_with_its_cause(raw, options, cause):
    with pytest.raises(UserError, match=cause):
        choose(raw, **options)


@pytest.mark.parametrize("options", [{"groups": 2, "method": "fit"}, {"latent": 512}, {"window": 64, "groups": 2}])
def test_a_context_that_rope_scaling_stretched_is_kept(options):
    assert choose(LLAMA_3, **options)[1].config()["max_position_embeddings"] == 2 * 8192


@pytest.mark.parametrize(("raw", "option"), [(SMOL, "latent"), (SMALL, "window")])
def test_at_half_the_choice_is_what_was_measured_to_win(raw, option):
    assert option in choose(raw, cache="54%", context="8k")[0].options


def test_a_shape_that_cannot_reach_the_context_is_passed_over():
    mistral = SMOL | {"model_type": "mistral", "num_key_value_heads": 8, "sliding_window": 4096}
    assert "groups" in choose(mistral, cache="50%", context="8k")[0].options


def test_a_window_that_covers_the_context_is_the_results_context():
    assert choose(SMOL, window="4k", context="2k")[1].config()["max_position_embeddings"] == 4096


def test_a_flag_for_one_shape_replaces_a_recipes_other():
    recipe = Recipe({"model": "any", "convert": {"groups": 8, "widen": 2, "method": "fit"}})
    assert recipe.settings(ConvertSettings, {"cache": "25%"}).groups is None
    assert Recipe({"model": "any", "convert": {"cache": 0.5}}).settings(ConvertSettings, {"groups": 2}).method == "mean"
