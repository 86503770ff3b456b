import anthropic
from job import MODEL, PROMPT, SCHEMA, STREAM, query

client = anthropic.Anthropic()
messages = [{"role": "user", "content": PROMPT}]
settings = {"model": MODEL, "max_tokens": 1024, "tools": [{"name": "query", "input_schema": SCHEMA}]}


def ask():
    if not STREAM:
        return client.messages.create(messages=messages, **settings)
    with client.messages.stream(messages=messages, **settings) as stream:
        return stream.get_final_message()


while (reply := ask()).stop_reason == "tool_use":
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": query(**call.input)} for call in calls]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
print(reply.content[0].text)
