"""The keys and roles that a message may have."""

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
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")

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
