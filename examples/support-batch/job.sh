#!/bin/sh
# The whole job, in a throwaway copy of this folder with a store of its own.
set -eu
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R "$(dirname "$0")/." "$copy"
cd "$copy"
export SKILLPURSE_STORE="$copy/ledger.db"

echo "== Review the skill, and approve ten cents"
skillpurse skills lock --yes
skillpurse task create batch-42

echo "== Begin in the CLI, and kill it when the first mail has gone but is not yet recorded"
MAIL_DELAY=9 skillpurse run --task batch-42 "Triage the open tickets" &
until [ -s sent.mbox ]; do
  kill -0 $!
  sleep 0.1
done
kill -9 $!
skillpurse task show batch-42

echo "== A worker finishes. It waits out the dead run's lease, and finds that mail in the outbox"
python3 worker.py batch-42

echo "== One mail for each permitted customer, under one budget"
grep '^To:' sent.mbox
skillpurse task log batch-42
skillpurse task show batch-42
