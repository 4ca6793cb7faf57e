"""The keys and roles that a message may have."""

from collections.abc import Mapping
from typing import Any

from aligner_data.reading.records.lookup import folded
from aligner_data.reading.records.values import Fields

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
SYSTEM_ROLES = ("system", "developer")
PROMPT_ROLES = (*SYSTEM_ROLES, "user")
CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose whole content is a call

TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
IMAGE_KEYS = ("image", "images", "image_url")  # on a message, as Ollama has them
MEDIA_KEYS = (*IMAGE_KEYS, "audio", "audios", "video", "videos")
# What else a tool's result may call its `name` and its `tool_call_id`.
RESULT_KEYS = {"tool_name": "name", **dict.fromkeys(("call_id", "tool_use_id", "id"), "tool_call_id")}

# True under these keys means that the text carries no loss.
SKIP_KEYS = ("masked", "no_loss", "skip_loss", "ignore_loss", "mask_loss")
# True under these is a decision to train. Under the others it may be a default that a converter wrote everywhere.
TRAIN_KEYS = ("train", "training", "trainable", "is_trainable", "should_train", "train_on")
# Under these, a message's flag that is neither on nor off is bad under every version of the rules.
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training", "masked")
FLAG_KEYS = frozenset(
    (*WEIGHT_KEYS, *SKIP_KEYS, *TRAIN_KEYS, "loss_mask", "step_loss_mask", "loss_scale", "compute_loss", "learn")
)
RANGE_KEYS = ("train_detail", "training_detail")


def speaker_of(message: Mapping[str, Any]) -> str:
    """The name of the message's role as the file has it, in lower case."""
    return folded(message.get("role", message.get("from")))


def content_of(message: Fields) -> Any:
    """The message's content under either of its names, or None."""
    return message.get("content", message.get("value"))


def flags_of(part: Fields) -> Fields:
    """The loss flags among the keys of a message or a content part."""
    return {key: value for key, value in part.items() if key in FLAG_KEYS}
