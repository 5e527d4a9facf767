"""What serving/Dockerfile says of TF Serving's image. The Makefile reads the same from it."""

import json
import re
import shlex

from tests.support import ROOT

SERVING = ROOT / "serving"
DOCKERFILE = (SERVING / "Dockerfile").read_text().replace("\\\n", "")
VERSION = re.search("^FROM tensorflow/serving:(.*)", DOCKERFILE, re.MULTILINE)[1]
FLAGS = json.loads(re.search("^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
ENVIRONMENT = dict(
    setting.split("=", 1)
    for line in re.findall("^ENV (.*)", DOCKERFILE, re.MULTILINE)
    for setting in shlex.split(line)
)
WHEELS = ROOT / ".venv" / f"tensorflow-{VERSION}"
LOADER = WHEELS / "loader"
