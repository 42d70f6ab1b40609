"""Where each family's output loads. docs/families.md says how each case was checked."""

from uptrain.families.modelling import MODELLING_FILES

EXPORTED_AS_GGUF = ("llama", "mistral", "qwen2")


def where_it_loads(model_type: str, widened: bool) -> str:
    if model_type in MODELLING_FILES:
        servers = "transformers alone, with trust_remote_code=True: no stock architecture can hold it"
    elif model_type in EXPORTED_AS_GGUF:
        servers = "transformers, vLLM and, after `uptrain export`, llama.cpp"
    elif model_type == "cohere" and widened:
        servers = "transformers alone"
    elif model_type == "phi":
        servers = "transformers and recent vLLM, as phi. llama.cpp and older versions of vLLM assume ungrouped heads"
    else:
        servers = "transformers and vLLM"
    return f"The output will load in {servers}."
