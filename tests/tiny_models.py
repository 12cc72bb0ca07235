"""Random models of the recipes' architectures, small enough to train in a test."""

import torch
import transformers
from tokenizers import pre_tokenizers

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "initializer_range": 0.15,  # at the usual 0.02 the frozen output layer is too flat for LoRA to move any token far
}


def byte_tokenizer():
    """One token a byte."""
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary | {"<|endoftext|>": 256}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL_TOKENS})
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def get_text_settings(tokenizer):
    return SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}


def make_tiny_qwen3(directory, **changes):
    tokenizer = byte_tokenizer()
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**get_text_settings(tokenizer) | changes)).save_pretrained(
        directory
    )
    tokenizer.save_pretrained(directory)
    return directory


def make_tiny_qwen3_5(directory):
    """Composite, like the real checkpoint: a vision tower, and both linear- and full-attention layers."""
    tokenizer = byte_tokenizer()
    text = get_text_settings(tokenizer) | {
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_ssm_dtype": "float32",
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    token_ids = dict(zip(names, tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS[2:]), strict=True))
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True, **token_ids)
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(directory)
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=tokenizer,
    ).save_pretrained(directory)
    return directory


def make_tiny_untied_llama(directory):
    """FSDP wraps an untied output layer separately."""
    tokenizer = byte_tokenizer()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**get_text_settings(tokenizer) | {"tie_word_embeddings": False})
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
