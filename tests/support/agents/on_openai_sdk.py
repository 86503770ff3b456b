import json

import openai
from job import MODEL, PROMPT, SCHEMA, STREAM, query

client = openai.OpenAI()
messages = [{"role": "user", "content": PROMPT}]
tools = [{"type": "function", "function": {"name": "query", "parameters": SCHEMA}}]


def ask():
    if not STREAM:
        return client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
    with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
        return stream.get_final_completion()


while (message := ask().choices[0].message).tool_calls:
    messages.append(message)
    for call in message.tool_calls:
        result = query(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
