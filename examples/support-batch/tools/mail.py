"""The mail server: here, an mbox file. Like a real one, it would happily send the same mail twice."""

import json
import mailbox
import os
import sys
import time
from email.message import EmailMessage
from pathlib import Path

NOT_HAPPENED = 75

reply = json.load(sys.stdin)
outbox = mailbox.mbox(Path(os.environ["SKILLPURSE_WORKSPACE"], "sent.mbox"))
# The operation's key is what lets `find` recognise the mail after a crash.
message_id = f"<{os.environ['SKILLPURSE_OPERATION']}@support.example.com>"

if sys.argv[1] == "send":
    message = EmailMessage()
    message["To"], message["Subject"], message["Message-ID"] = reply["to"], f"Ticket {reply['ticket']}", message_id
    message.set_content(reply["body"])
    outbox.add(message)
    outbox.flush()
    time.sleep(float(os.environ.get("MAIL_DELAY", 0)))
elif not any(sent["Message-ID"].strip() == message_id for sent in outbox):
    sys.exit(NOT_HAPPENED)
print(f"Sent as {message_id}")
