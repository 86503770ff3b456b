import json
import os
import re

from skillpurse.server.log import Log


def test_a_line_is_plain_ascii_without_keys_and_one_that_cannot_be_worded_ends_nothing():
    reading, writing = os.pipe()
    log = Log(writing)
    log.event("broken", detail={(1, 2): "a key that JSON can't have"})
    log.event("request", path="/é\x1b/skp_0123456789abcdef", tenant=None)
    log.stop()
    os.close(writing)
    with open(reading, "rb") as pipe:
        fault, request = (json.loads(line.decode("ascii")) for line in pipe)
    assert (fault["event"], fault["error"]) == ("fault", "TypeError")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", request.pop("time"))
    assert request == {"event": "request", "path": "/é\x1b/skp_..."}
