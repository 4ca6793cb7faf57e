"""Gives each tool's result to its call. Most templates pair the two by their places, and some by their ids."""

from collections import Counter
from dataclasses import replace
from typing import Any

from aligner_data.reading.records.example import Chat

Message = dict[str, Any]
# Both come first, because some files give all their calls one id.
_KEYS_TO_PAIR_BY = (("tool_call_id", "name"), ("tool_call_id",), ("name",), ())


def with_paired_results(chat: Chat) -> Chat:
    """The chat with each run of results in the order of its calls, and with an id that both sides share."""
    messages, order = list(chat.messages), list(range(len(chat.messages)))
    start = 0
    while start < len(messages):
        first_result = start
        while first_result < len(messages) and "tool_calls" in messages[first_result]:
            first_result += 1
        end = first_result
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        if start < first_result < end:
            order[first_result:end] = _pair(messages, range(start, first_result), range(first_result, end))
        start = max(end, start + 1)
    place = {old: new for new, old in enumerate(order)}
    return replace(
        chat,
        messages=[messages[old] for old in order],
        untrained=frozenset(place[old] for old in chat.untrained),
        weightless=frozenset(place[old] for old in chat.weightless),
        untrained_ranges=chat.untrained_ranges and {place[old]: each for old, each in chat.untrained_ranges.items()},
    )


def _pair(messages: list[Message], callers: range, results: range) -> list[int]:
    """The results' indices in the order of their calls. Messages that gain an id are replaced by copies."""
    places = [(index, number) for index in callers for number in range(len(messages[index]["tool_calls"]))]
    calls = [messages[index]["tool_calls"][number] for index, number in places]
    ids = [call.get("id") for call in calls]
    are_distinct = None not in ids and len(set(ids)) == len(ids)
    if ids == [messages[index].get("tool_call_id") for index in results] and (are_distinct or len(ids) == 1):
        return list(results)
    result_of = _results_of_calls(calls, {index: messages[index] for index in results})
    uses = Counter(ids)
    for number, result in result_of.items():
        index, own = places[number]
        if ids[number] is None or uses[ids[number]] > 1:
            made_up = f"c{index:04d}{own:04d}"  # nine letters and digits, which Mistral's templates demand
            given = messages[result].get("tool_call_id")
            uses[given] += 1
            own_calls = list(messages[index]["tool_calls"])
            own_calls[own] = calls[number] = calls[number] | {"id": given if given and uses[given] == 1 else made_up}
            messages[index] = messages[index] | {"tool_calls": own_calls}
        messages[result] = messages[result] | {"tool_call_id": calls[number]["id"]}
    paired = [result_of[number] for number in sorted(result_of)]
    return paired + sorted({*results} - {*paired})


def _results_of_calls(calls: list[Message], results: dict[int, Message]) -> dict[int, int]:
    """For the number of each call that has a result, that result's index: by id, then by name, then by position."""
    result_of: dict[int, int] = {}
    free = dict(results)
    for keys in _KEYS_TO_PAIR_BY:
        waiting: dict[tuple[Any, ...], list[int]] = {}
        for number in reversed(range(len(calls))):
            call = {"tool_call_id": calls[number].get("id"), "name": calls[number]["function"]["name"]}
            if number not in result_of and all(call[key] for key in keys):
                waiting.setdefault(tuple(call[key] for key in keys), []).append(number)
        for index, result in list(free.items()):
            if numbers := waiting.get(tuple(result.get(key) for key in keys)):
                result_of[numbers.pop()] = index
                del free[index]
    return result_of
