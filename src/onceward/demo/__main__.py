import argparse
import sys

from onceward.demo import DEFAULT_MODEL, main
from onceward.errors import OncewardError

parser = argparse.ArgumentParser("python -m onceward.demo")
parser.add_argument("--model", help=f"default: ONCEWARD_MODEL, or {DEFAULT_MODEL}")
parser.add_argument("--store", help="default: a temporary one")
parser.add_argument("--scope", default="default")
parser.add_argument("--json", action="store_true", dest="json_output")
try:
    sys.exit(main(**vars(parser.parse_args())))
except OncewardError as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
