"""This SDK runs the tool loop itself."""

from google import genai
from job import MODEL, PROMPT, STREAM, query

client = genai.Client()
chat = client.chats.create(model=MODEL, config={"tools": [query]})
replies = chat.send_message_stream(PROMPT) if STREAM else [chat.send_message(PROMPT)]
print("".join(part.text or "" for reply in replies for part in reply.parts or ()))
