import re

from tests.support import REPO


def test_the_support_batch_survives_its_kill_with_one_mail_for_each_customer(home):
    job = home.spawn(["python", "offline_model.py", "./job.sh"], cwd=REPO / "examples/support-batch")
    printed, errors = job.communicate()
    assert job.returncode == 0, printed + errors
    assert re.findall(r"(?m)^To: (\w+)@", printed) == ["billing", "design", "ops"]
    assert re.search(r'(?m)^17: .*"sent_earlier": true', printed)
    assert re.search(r"(?m)^19: Not sent", printed)
    assert re.search(r"cost +\$0\.10 +\$0\.06\d+ +\$0\.00 ", printed.rpartition("Task batch-42")[2])
