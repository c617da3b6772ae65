"""What each of `launch.Workers` runs: the commands on standard input, one JSON list a line."""

import json
import sys

from llm_unlearn import cli
from llm_unlearn.runtime import distributed

while line := distributed.on_rank_zero(sys.stdin.readline):
    status = cli.main(json.loads(line), standalone_mode=False)
    assert not any(distributed.all_gather([status]))
    distributed.on_rank_zero(lambda: print(sys.argv[1], flush=True))
