"""Real processors and tiny models of six families, built offline around a small tokenizer. None needs torchvision."""

import functools
from importlib.resources import files

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from aligner_data import DataModule, Topology

FAMILIES = ("llava", "llava_next", "idefics3", "qwen2_5_vl", "gemma3", "llava_onevision")
# Like LLaVA 1.5's: it takes no string, puts the images first, ends each text in a space and writes no BOS.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for part in m.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "vocab_size": 320, "pad_token_id": None}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def trl_template(name):
    return files("trl").joinpath("chat_templates", f"{name}.jinja").read_text()


def tokenizer(special, *, bos=None, eos, **named):
    """A token for each byte. Two line breaks merge, so the text around an image is not the sum of its pieces."""
    vocabulary = {letter: n for n, letter in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", eos, *filter(None, [bos]), *special, *named.values()])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token="<pad>",
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )


class WithoutVideo:
    """Lets a real processor do without its video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


class QwenProcessor(WithoutVideo, hf.Qwen2_5_VLProcessor):
    pass


class OnevisionProcessor(WithoutVideo, hf.LlavaOnevisionProcessor):
    """It gives an image fewer tokens if the sample has another."""


@functools.cache
def processor(family, backend="Pil"):
    def images(name, **options):
        return getattr(hf, f"{name}ImageProcessor{backend}")(**options)

    clip = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    crop = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
    match family:
        case "llava":
            own = tokenizer(["<image>"], bos="<s>", eos="</s>")
            return hf.LlavaProcessor(images("CLIP", **crop), own, chat_template=LLAVA_TEMPLATE, **clip)
        case "llava_next":
            own = tokenizer(["<image>"], bos="<s>", eos="</s>")
            tiles = images("LlavaNext", image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]], **crop)
            return hf.LlavaNextProcessor(tiles, own, chat_template=LLAVA_TEMPLATE, **clip)
        case "idefics3":
            places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
            special = ["<image>", "<fake_token_around_image>", "<global-img>", *places]
            own = tokenizer(special, bos="<|begin_of_text|>", eos="<end_of_utterance>")
            tiles = images("Idefics3", size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
            return hf.Idefics3Processor(tiles, own, image_seq_len=4, chat_template=trl_template("idefics3"))
        case "qwen2_5_vl":
            special = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
            patches = images("Qwen2VL", size={"shortest_edge": 32 * 32, "longest_edge": 96 * 96}, patch_size=8)
            own = tokenizer(special, eos="<|im_end|>")
            return QwenProcessor(patches, own, None, chat_template=trl_template("qwen2_5_vl"))
        case "gemma3":
            named = {
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
                "image_token": "<image_soft_token>",
            }
            own = tokenizer(["<start_of_turn>"], bos="<bos>", eos="<end_of_turn>", **named)
            square = images("Gemma3", size=SQUARE)
            return hf.Gemma3Processor(square, own, chat_template=trl_template("gemma3"), image_seq_length=4)
        case "llava_onevision":
            own = tokenizer(["<image>", "<video>"], eos="</s>")
            tiles = images("LlavaOnevision", image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]], size=SQUARE)
            return OnevisionProcessor(tiles, own, None, num_image_tokens=16, chat_template=LLAVA_TEMPLATE)


def model(family, seed=0):
    token = processor(family).tokenizer.convert_tokens_to_ids
    match family:
        case "llava":
            config = hf.LlavaConfig(
                text_config={"model_type": "llama", **TEXT},
                vision_config={"model_type": "clip_vision_model", **VISION},
                image_token_index=token("<image>"),
            )
        case "idefics3":
            config = hf.Idefics3Config(
                text_config={"model_type": "llama", **TEXT},
                vision_config=VISION,
                image_token_id=token("<image>"),
                pad_token_id=token("<pad>"),
            )
        case "qwen2_5_vl":
            rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
            vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
            config = hf.Qwen2_5_VLConfig(
                text_config={**TEXT, "rope_parameters": rope, "bos_token_id": None, "eos_token_id": None},
                vision_config={**vision, "patch_size": 8, "window_size": 32, "fullatt_block_indexes": [0]},
                image_token_id=token("<|image_pad|>"),
                video_token_id=token("<|video_pad|>"),
                vision_start_token_id=token("<|vision_start|>"),
            )
        case "gemma3":
            config = hf.Gemma3Config(
                text_config={**TEXT, "head_dim": 16},
                vision_config=VISION,
                mm_tokens_per_image=4,
                image_token_index=token("<image_soft_token>"),
            )
    torch.manual_seed(seed)
    made = hf.AutoModelForImageTextToText.from_config(config)
    for parameter in made.parameters():  # At their usual size, weights this few hardly look at other tokens.
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return made


def module(family, rows, *, rank=0, ranks=1, **keys):
    """`rows` are records or a path. `train` or `blend` among the keys replaces them."""
    train = {"train": {"records": rows} if isinstance(rows, list) else rows and str(rows)}
    defaults = {"processor": processor(family), "global_batch_size": 6, "micro_batch_size": 3, "num_workers": 0}
    if "global_batch_tokens" in keys:
        del defaults["global_batch_size"]
    return DataModule.from_config({**train, **defaults, **keys}, topology=Topology(rank, ranks))


def epoch(data):
    return list(data.train_dataloader(data.initial_state()))


def by_the_processor(family, conversations, *, generation_prompt=False, **kwargs):
    options = {"padding": True, "padding_side": "left" if generation_prompt else "right", **kwargs}
    return processor(family).apply_chat_template(
        conversations,
        add_generation_prompt=generation_prompt,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
