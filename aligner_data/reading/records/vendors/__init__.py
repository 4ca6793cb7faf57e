"""Each vendor's way to write messages, tools and rows, in a file of its own that turns it into the usual one.

The tables here are all that the rest of the package knows of them.
"""

from aligner_data.reading.records.vendors import (
    anthropic,
    bedrock,
    exchanges,
    gemini,
    gemma,
    harmony,
    llama_factory,
    ms_swift,
    mt_bench,
    nemo_gym,
    nemo_rl,
    olmo,
    openai_preference,
    openai_responses,
    xlam,
)
from aligner_data.reading.records.vendors.interface import MessageTranslator, ToolTranslator, VendorSchema

# In each table the first that applies is used.
MESSAGE_TRANSLATORS: tuple[MessageTranslator, ...] = (
    openai_responses.messages,
    harmony.messages,
    gemini.messages,
    bedrock.messages,
    anthropic.messages,
)
# These count as row rules, since the rows that they read were bad or read otherwise under rules version 1.
LATER_MESSAGE_TRANSLATORS: tuple[MessageTranslator, ...] = (
    olmo.messages,
    gemma.messages,
    llama_factory.messages,
    exchanges.messages,
)
TOOL_TRANSLATORS: tuple[ToolTranslator, ...] = (anthropic.tools, bedrock.tools, gemini.tools)
VENDOR_SCHEMAS: dict[str, VendorSchema] = {
    vendor.SCHEMA.name: vendor.SCHEMA
    for vendor in (openai_preference, nemo_gym, openai_responses, gemini, nemo_rl, ms_swift, xlam, mt_bench)
}
