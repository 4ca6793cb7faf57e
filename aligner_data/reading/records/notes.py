"""The notes that reading a record can give. A note is a short fixed phrase, which the report counts."""

CALLS_WITHOUT_TOOLS = "tool calls with no tool list"
CONTEXT_LEFT_OUT = "a system prompt, tools or a history that a plain prompt leaves out"
PROMPT_GUESSED = "no prompt column, so the words that both sides start with are the prompt"
HIDDEN_REASONING = "reasoning that the vendor encrypted, which is left out"
IGNORED_KEY = "a key in a message that is ignored"  # followed by a colon and the key
